"""Writes the benchmark models as ONNX files with free batch and sequence axes.

pip install -e '.[bench]'
python benchmarks/export_models.py FOLDER [NAME ...]
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

DEFAULT_FOLDER = Path(__file__).parent / "models"
MINILM = "Xenova/all-MiniLM-L6-v2"
PUBLISHED = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
PRETRAINED = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "bert": ("AutoModel", "google-bert/bert-base-uncased"),
    "sst2": ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "gpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
}
UNTRAINED = {
    "resnet18": ("ResNetConfig", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    "mobilenetv2": ("MobileNetV2Config", {}),
}


def model_path(name: str, folder: Path = DEFAULT_FOLDER) -> Path:
    """The model's file, exported first if it is missing. That happens in another process, to keep PyTorch out."""
    path = folder / f"{name}.onnx"
    if not path.exists() and subprocess.run([sys.executable, __file__, folder, name], stdout=sys.stderr).returncode:
        sys.exit(f"cannot export {name}; the benchmarks need `pip install -e '.[bench]'` and the Hugging Face Hub")
    return path


def build(name: str):
    import torch
    import transformers

    if name in PRETRAINED:
        family, repository = PRETRAINED[name]
        settings = {"use_cache": False} if name == "gpt2" else {}
        return getattr(transformers, family).from_pretrained(repository, **settings)
    family, settings = UNTRAINED[name]
    config = getattr(transformers, family)(num_labels=1000, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    # One batch settles the statistics, so that activations have a usual scale.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model


def export(name: str, path: Path) -> None:
    import torch

    torch.manual_seed(0)
    model = build(name)
    if model.main_input_name == "pixel_values":
        example, axes = {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}
    else:
        example = {"input_ids": torch.randint(1000, 20000, (2, 32)), "attention_mask": torch.ones(2, 32).long()}
        axes = {0: "batch", 1: "seq"}

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=["out"],
        dynamic_shapes=((axes,) * len(example),),
        dynamo=True,
        verbose=False,
    ).save(path, external_data=False)


def main() -> None:
    known = [*PUBLISHED, *PRETRAINED, *UNTRAINED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown model {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or known:
        path, partial = arguments.folder / f"{name}.onnx", arguments.folder / f"{name}.partial.onnx"
        if path.exists():
            continue
        if name in PUBLISHED:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(MINILM, PUBLISHED[name]), partial)
        else:
            export(name, partial)
        partial.replace(path)


if __name__ == "__main__":
    main()
