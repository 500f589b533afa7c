"""The engines of the decoding race. Each imports only its own library, so that its peak memory is its own."""

import collections
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Takes new tokens, and gives the last one's logits.
Step = Callable[[np.ndarray], np.ndarray]


class Turn(NamedTuple):
    """Seconds for the prompt and for the mean token after it, and the prompt's logits."""

    prompt: float
    token: float
    logits: np.ndarray | None = None


def decoder_config(folder: Path) -> dict:
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]


def time_steps(step: Step, prompt: np.ndarray, tokens: int) -> Turn:
    began = time.perf_counter()
    logits = first = step(prompt[None])
    middle = time.perf_counter()
    for _ in range(tokens):
        logits = step(np.array([[logits.argmax()]]))
    return Turn(middle - began, (time.perf_counter() - middle) / tokens, first)


class Stream:
    def __init__(self, folder: Path, threads: int, cache: str = "float32") -> None:
        import graphweld

        self.session, self.cache = graphweld.compile(folder / "model.onnx", threads=threads, cache=False), cache
        self.tiers = collections.Counter(step.tier for step in self.session.placement())

    def turn(self, prompt: np.ndarray, tokens: int) -> Turn:
        stream = self.session.stream(cache=self.cache)
        return time_steps(lambda ids: stream.run({"input_ids": ids})["logits"][0, -1], prompt, tokens)


class PlainLoop:
    """Passes the cache back in through `InferenceSession`, as optimum does."""

    def __init__(self, folder: Path, threads: int, library: str) -> None:
        engine = __import__(library)
        options = engine.SessionOptions()
        options.intra_op_num_threads = threads
        os.environ["GRAPHWELD_CACHE_PROGRAMS"] = "0"
        self.session = engine.InferenceSession(str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"])
        config = decoder_config(folder)
        self.empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.pasts = [name for name in self.inputs if name.startswith("past_key_values")]
        self.outputs = ["logits", *(name.replace("past_key_values", "present") for name in self.pasts)]

    def turn(self, prompt: np.ndarray, tokens: int) -> Turn:
        feeds = dict.fromkeys(self.pasts, self.empty)

        def step(ids: np.ndarray) -> np.ndarray:
            past = feeds[self.pasts[0]].shape[2]
            total = past + ids.shape[1]
            feeds.update(input_ids=ids, attention_mask=np.ones((1, total), np.int64))
            if "position_ids" in self.inputs:
                feeds["position_ids"] = np.arange(past, total)[None]
            logits, *presents = self.session.run(self.outputs, feeds)
            feeds.update(zip(self.pasts, presents, strict=True))
            return logits[0, -1]

        return time_steps(step, prompt, tokens)


class GenAI:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        self.library, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = onnxruntime_genai.Model(config)

    def turn(self, prompt: np.ndarray, tokens: int) -> Turn:
        """Its cache is no longer than the turn needs, and it may not stop early."""
        options, length = self.library.GeneratorParams(self.model), len(prompt) + tokens + 2
        options.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = self.library.Generator(self.model, options)
        began = time.perf_counter()
        generator.append_tokens(prompt.astype(np.int32))
        prompt_seconds = time.perf_counter() - began
        logits = generator.get_output("logits")[0, -1].copy()
        generator.generate_next_token()  # the first comes from the prompt's logits, with no run
        began = time.perf_counter()
        for _ in range(tokens):
            generator.generate_next_token()
        return Turn(prompt_seconds, (time.perf_counter() - began) / tokens, logits)


class LlamaCpp:
    """Its first turn tries flash attention on and off, and keeps the faster for the prompt and for a token."""

    def __init__(self, folder: Path, threads: int, llama_cpp: Path) -> None:
        self.command = [llama_cpp / "build/bin/llama-bench", "-m", folder / "model.gguf", "-t", threads]
        self.flash = {"prompt": ["on", "off"], "token": ["on", "off"]}

    def turn(self, prompt: np.ndarray, tokens: int) -> Turn:
        whole = self._seconds("prompt", "-p", len(prompt), "-n", 0)
        return Turn(whole, self._seconds("token", "-p", 0, "-n", tokens, "-d", len(prompt)) / tokens)

    def _seconds(self, phase: str, *options: object) -> float:
        seconds = {}
        for flash in self.flash[phase]:
            words = map(str, [*self.command, *options, "-fa", flash, "-r", 1, "-o", "json"])
            (result,) = json.loads(subprocess.run([*words], check=True, capture_output=True).stdout)
            seconds[flash] = result["avg_ns"] / 1e9
        self.flash[phase] = [min(seconds, key=seconds.get)]
        return min(seconds.values())


# What follows runs in an engine's own process.
_engine = None


def start(make: Callable, folder: Path, threads: int) -> None:
    global _engine
    _engine = make(folder, threads)


def take_turn(prompt: np.ndarray, tokens: int) -> Turn:
    return _engine.turn(prompt, tokens)


def facts() -> dict:
    """llama-bench is another process, so its memory is not known."""
    status = Path("/proc/self/status")
    known = status.exists() and not isinstance(_engine, LlamaCpp)
    peak = int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if known else None
    return {"peak_mebibytes": peak, "tiers": dict(getattr(_engine, "tiers", {}))}
