"""Each engine, set up as its own documentation advises for the lowest latency."""

import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import graphweld

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Engine:
    run: Callable[[Feeds], Any]  # what is timed
    named: Callable[[Any], Feeds]  # turns what `run` returns into outputs by name
    facts: dict[str, Any] = field(default_factory=dict)


def _graphweld(path: str, settings: dict[str, Any], feeds: list[Feeds]) -> Engine:
    from graphweld.report.precisions import describe_precisions  # a peer's process should not load our kernels

    session = graphweld.compile(path, **settings, cache=False)  # writing it would disturb the timing
    session.run(feeds[0])
    steps = session.placement()
    tiers = Counter(step.tier for step in steps)
    facts = {"version": graphweld.__version__, "precision": describe_precisions(steps), "tiers": dict(tiers)}
    return Engine(session.run, dict, facts)


def _onnxruntime(path: str, settings: dict[str, Any], feeds: list[Feeds]) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.log_severity_level = 3
    classes = onnxruntime.capi.onnxruntime_inference_collection  # which `patch_onnxruntime` leaves alone
    session = classes.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = settings.get("outputs") or [output.name for output in session.get_outputs()]
    return Engine(
        lambda inputs: session.run(names, inputs),
        lambda outputs: dict(zip(names, outputs, strict=True)),
        {"version": onnxruntime.__version__, "precision": "f32"},
    )


def _openvino(path: str, settings: dict[str, Any], feeds: list[Feeds]) -> Engine:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then falls back on a silent stub
    openvino = importlib.import_module("openvino")
    core = openvino.Core()
    model = core.read_model(path)
    used = {name for port in model.inputs for name in port.get_names()} & feeds[0].keys()
    shapes = {name: {inputs[name].shape for inputs in feeds} for name in used}
    if all(len(seen) == 1 for seen in shapes.values()):
        model.reshape({name: openvino.PartialShape(list(seen.pop())) for name, seen in shapes.items()})
    precision = settings.get("precision", "f32")  # left alone, it would pick bf16
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    config |= {"INFERENCE_NUM_THREADS": settings["threads"]}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return Engine(
        lambda inputs: request.infer({name: inputs[name] for name in used}, share_inputs=True, share_outputs=True),
        lambda outputs: {name: array for port, array in outputs.items() for name in port.get_names()},
        {"version": openvino.__version__.partition("-")[0], "precision": precision},
    )


ENGINES = {"graphweld": _graphweld, "onnxruntime": _onnxruntime, "openvino": _openvino}
