"""Writes the models of real_models.py as ONNX files, each with sample inputs in NAME.npz.

A name that ends in `-traced` goes through PyTorch's older exporter, as most published files did.
"""

import argparse
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx

PUBLISHED = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
PRETRAINED = {
    "detr": ("AutoModelForObjectDetection", "facebook/detr-resnet-50"),
    "wav2vec2": ("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    "gpt2-cache": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "whisper-encoder": ("WhisperModel", "openai/whisper-tiny"),
    "t5-encoder": ("T5EncoderModel", "google-t5/t5-small"),
    "dinov2": ("AutoModel", "facebook/dinov2-small"),
    "mpnet": ("AutoModel", "sentence-transformers/all-mpnet-base-v2"),
}
LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
DEBERTA = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "relative_attention": True}
DEBERTA |= {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True, "vocab_size": 20000}
EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
UNTRAINED = {
    "llama": ("AutoModel", "LlamaConfig", LLAMA | {"num_hidden_layers": 4, "use_cache": False}),
    "llama-cache": ("AutoModelForCausalLM", "LlamaConfig", LLAMA | {"num_hidden_layers": 8}),
    "deberta": ("AutoModel", "DebertaV2Config", DEBERTA | {"num_hidden_layers": 4}),
    "swin": ("AutoModel", "SwinConfig", {}),
    "convnext": ("AutoModel", "ConvNextConfig", {"layer_scale_init_value": 0.5}),
    "efficientnet": ("AutoModel", "EfficientNetConfig", EFFICIENTNET_B0),
    "regnet": ("AutoModel", "RegNetConfig", {"hidden_sizes": [48, 104, 208, 440], "groups_width": 8}),
    "segformer": ("AutoModelForSemanticSegmentation", "SegformerConfig", {"num_labels": 19}),
}
SKETCHED = {"yolo": 416, "unet": 256, "mobilenetv3": 224}  # with the side of the image
NAMES = [*PUBLISHED, *PRETRAINED, *UNTRAINED, *SKETCHED, "gpt2-merged"]


def build(name: str):
    import torch
    import transformers
    import vision_nets

    if name == "detr":  # its published configuration would need timm for the backbone
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, num_labels=91))
    if name in PRETRAINED:
        family, repository = PRETRAINED[name]
        model = getattr(transformers, family).from_pretrained(repository)
        return model.encoder if name == "whisper-encoder" else model
    if name in SKETCHED:
        model = vision_nets.NETS[name]()
    else:
        family, config, settings = UNTRAINED[name]
        model = getattr(transformers, family).from_config(getattr(transformers, config)(**settings))
    # One batch settles the statistics, so that activations have a usual scale.
    if norms := [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
        for layer in norms:
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
        with torch.no_grad():
            model.train()(torch.randn(2, 3, 224, 224))
    return model


def example(name: str, model) -> dict[str, tuple[np.ndarray, dict[int, str]]]:
    """Each input, with the names of its free axes."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    if name in SKETCHED:
        return {"image": (normal(1, 3, SKETCHED[name], SKETCHED[name]), {})}
    if name.endswith("-cache"):
        config, tokens = model.config, {1: "new"}
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        inputs = {
            "input_ids": (random.integers(1000, 20000, (1, 3)), tokens),
            "attention_mask": (np.ones((1, 35), np.int64), {1: "total"}),
            "position_ids": (np.arange(32, 35)[None], tokens),
        }
        for index in range(2 * config.num_hidden_layers):
            inputs[f"past_{index}"] = (
                normal(1, heads, 32, config.hidden_size // config.num_attention_heads),
                {2: "past"},
            )
        return inputs
    if model.main_input_name == "input_ids":
        ids, axes = random.integers(1000, 20000, (1, 128)), {1: "length"}
        return {"input_ids": (ids, axes), "attention_mask": (np.ones_like(ids), axes)}
    if name == "wav2vec2":
        return {"input_values": (normal(1, 48000), {1: "samples"})}
    if name == "whisper-encoder":
        return {"input_features": (normal(1, 80, 3000), {})}
    return {"pixel_values": (normal(1, 3, 480, 640) if name == "detr" else normal(1, 3, 224, 224), {})}


def export(name: str, path: Path, traced: bool) -> dict[str, np.ndarray]:
    import torch
    import transformers

    torch.manual_seed(0)
    model = build(name)
    inputs = example(name, model)
    pasts = [key for key in inputs if key.startswith("past_")]
    outputs = ["out", *(["boxes"] if name == "detr" else []), *(key.replace("past", "present") for key in pasts)]

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            named = dict(zip(inputs, tensors, strict=True))
            if not pasts:
                return self.model(**named)[: len(outputs)]
            past = [named.pop(key) for key in pasts]
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(**named, past_key_values=cache, use_cache=True).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    arguments = Flat().eval(), tuple(torch.from_numpy(array) for array, _ in inputs.values())
    settings = {"input_names": list(inputs), "output_names": outputs, "dynamo": not traced, "verbose": False}
    free = {key: axes for key, (_, axes) in inputs.items()}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if traced:
            torch.onnx.export(*arguments, path, dynamic_axes=free, opset_version=17, **settings)
        else:
            shapes = (tuple(axes or None for axes in free.values()),) if any(free.values()) else None
            torch.onnx.export(*arguments, dynamic_shapes=shapes, **settings).save(path, external_data=False)
    return {key: array for key, (array, _) in inputs.items()}


def merge_branches(path: Path) -> None:
    """Put the decoder in both branches of an If that share their weights, the form in which Optimum publishes one."""
    model = onnx.load(path)
    graph, branches = model.graph, {}
    for side in ("then", "else"):
        branch = onnx.helper.make_graph(graph.node, side, [], graph.output)
        renamed = {name: f"{side}/{name}" for node in branch.node for name in node.output}
        for node in branch.node:
            node.input[:], node.output[:] = (
                [renamed.get(name, name) for name in end] for end in (node.input, node.output)
            )
        for output in branch.output:
            output.name = renamed[output.name]
        branches[f"{side}_branch"] = branch
    del graph.node[:], graph.value_info[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], [end.name for end in graph.output], **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)


def download(name: str, path: Path) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(*PUBLISHED[name]), path)
    random = np.random.default_rng(0)
    if name == "piper":  # scales of 0 switch its noise off, so that engines can agree
        phonemes = random.integers(14, 60, (1, 100))
        return {"input": phonemes, "input_lengths": np.array([100]), "scales": np.float32([0, 1, 0])}
    style = random.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": random.integers(43, 69, (1, 16)), "style": style, "speed": np.float32([1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name.removesuffix("-traced") not in NAMES]:
        parser.error(f"unknown model {unknown[0]}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        base, partial = name.removesuffix("-traced"), arguments.folder / f"{name}.partial.onnx"
        if base in PUBLISHED:
            feeds = download(base, partial)
        else:
            feeds = export(base.replace("-merged", "-cache"), partial, traced=base != name)
        if base.endswith("-merged"):
            merge_branches(partial)
            feeds["use_cache_branch"] = np.array([True])
        np.savez(arguments.folder / f"{name}.npz", **feeds)
        partial.replace(arguments.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
