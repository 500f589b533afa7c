"""Writes the benchmark's decoders as ONNX Runtime GenAI's builder does, in float32 and with 4-bit weights.

pip install -e '.[bench]'
python benchmarks/export_decoders.py FOLDER [NAME ...] [--llama-cpp DIR]

Each goes in FOLDER/NAME-fp32 and FOLDER/NAME-int4, and gives the last token's logits only, as llama.cpp does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# These have the shapes of Qwen3-0.6B and Llama-3.2-1B. Their weights are random, so 16 bits cannot hold them.
SEEDED = {
    "qwen3": ("Qwen3Config", (151936, 1024, 3072, 28, 16), {"num_key_value_heads": 8, "head_dim": 128}),
    "llama-1b": ("LlamaConfig", (128256, 2048, 8192, 16, 32), {"num_key_value_heads": 8}),
}
DECODERS = ["smollm", *SEEDED]
PRECISIONS = ("fp32", "int4")


def decoder_folder(name: str, precision: str, models: Path, llama_cpp: Path | None = None) -> Path:
    """The decoder's folder, exported first if it is missing. That happens in another process, to keep PyTorch out."""
    folder = models / f"{name}-{precision}"
    if not (folder / ("model.gguf" if llama_cpp else "model.onnx")).exists():
        command = [sys.executable, __file__, models, name, *(["--llama-cpp", llama_cpp] if llama_cpp else [])]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"cannot export {name}; the benchmarks need `pip install -e '.[bench]'` and the Hugging Face Hub")
    return folder


def write_seeded(name: str, checkpoint: Path) -> None:
    import torch
    import transformers

    family, sizes, settings = SEEDED[name]
    settings = settings | dict(zip(_SIZES, sizes, strict=True))
    config = getattr(transformers, family)(
        tie_word_embeddings=True, max_position_embeddings=8192, bos_token_id=1, eos_token_id=2, **settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(checkpoint)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(checkpoint)  # the builder wants one


def write_onnx(checkpoint: Path, precision: str, target: Path, scratch: Path) -> None:
    builder = Path(find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    options = ["-i", checkpoint, "-o", scratch / precision, "-p", precision, "-e", "cpu", "-c", scratch / "cache"]
    command = [sys.executable, builder, *options, "--extra_options", "hf_token=false", "prune_lm_head=true"]
    subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    (scratch / precision).rename(target)


def write_gguf(checkpoint: Path, llama_cpp: Path, target: Path, scratch: Path) -> None:
    """Every matrix is in Q4_0, the output head too, as in the ONNX file."""
    whole, small = scratch / "f16.gguf", scratch / "q4_0.gguf"
    converter = llama_cpp / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, checkpoint, "--outfile", whole, "--outtype", "f16"], check=True)
    subprocess.run([llama_cpp / "build/bin/llama-quantize", "--pure", whole, small, "Q4_0"], check=True)
    small.rename(target)


def export(name: str, models: Path, llama_cpp: Path | None) -> None:
    missing = [precision for precision in PRECISIONS if not (models / f"{name}-{precision}").exists()]
    gguf = models / f"{name}-int4" / "model.gguf"
    needs_gguf = llama_cpp is not None and not gguf.exists()
    if not missing and not needs_gguf:
        return
    with tempfile.TemporaryDirectory(dir=models, prefix=".partial-") as folder:
        scratch = Path(folder)
        if name in SEEDED:
            write_seeded(name, checkpoint := scratch / "checkpoint")
        else:
            from huggingface_hub import snapshot_download

            checkpoint = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        for precision in missing:
            write_onnx(checkpoint, precision, models / f"{name}-{precision}", scratch)
        if needs_gguf:
            write_gguf(checkpoint, llama_cpp, gguf, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(DECODERS)} (default: smollm)")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="a built llama.cpp, to write smollm as GGUF too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(DECODERS):
        parser.error(f"unknown model {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or ["smollm"]:
        export(name, arguments.folder, None if name in SEEDED else arguments.llama_cpp)


if __name__ == "__main__":
    main()
