"""Races eager PyTorch on a forward and a backward pass, with every weight as an input that gets a gradient.

The networks have seeded weights, and are in training mode without dropout. A warning from graphweld is an error.
"""

import argparse
import io
import statistics
import time
import types
import warnings
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch
import transformers

import graphweld as gw
from graphweld.cli.options import positive
from graphweld.report.table import format_table

_REST = 0.1  # seconds, in which the other engine's threads stop spinning

Batch = dict[str, torch.Tensor]


class Classifier(torch.nn.Module):
    """The cross-entropy of a network that gives `logits`, as those of `transformers` do."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, labels: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(*inputs).logits, labels)


def resnet18() -> tuple[Classifier, Batch]:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    batch = {"labels": torch.randint(1000, (8,)), "images": torch.randn(8, 3, 224, 224)}
    return Classifier(transformers.ResNetForImageClassification(config)), batch


def minilm() -> tuple[Classifier, Batch]:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    tokens = torch.randint(1000, 30000, (8, 128))
    batch = {"labels": torch.randint(2, (8,)), "tokens": tokens, "mask": torch.ones_like(tokens)}
    return Classifier(transformers.BertForSequenceClassification(config)), batch


def mobilenetv2() -> tuple[Classifier, Batch]:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False, classifier_dropout_prob=0.0)
    batch = {"labels": torch.randint(1000, (8,)), "images": torch.randn(8, 3, 160, 160)}
    return Classifier(transformers.MobileNetV2ForImageClassification(config)), batch


class WordModel(torch.nn.Module):
    def __init__(self, words: int, size: int) -> None:
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(words, size), torch.nn.Linear(size, words)
        self.layers = torch.nn.LSTM(size, size, 2)

    def forward(self, tokens: torch.Tensor) -> types.SimpleNamespace:
        return types.SimpleNamespace(logits=self.head(self.layers(self.embedding(tokens))[0]).flatten(0, 1))


def lstm() -> tuple[Classifier, Batch]:
    batch = {"labels": torch.randint(10000, (35 * 20,)), "tokens": torch.randint(10000, (35, 20))}
    return Classifier(WordModel(10000, 256)), batch


MODELS = {"resnet18": resnet18, "mobilenetv2": mobilenetv2, "minilm": minilm, "lstm": lstm}


def exported(network: Classifier, batch: Batch) -> tuple[ir.Model, dict[str, np.ndarray]]:
    """A model whose parameters are inputs, and its feeds."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(batch.values()),
            file,
            input_names=list(batch),
            output_names=["loss"],
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            opset_version=17,
            dynamo=False,
        )
    model, parameters = gw.load(file.getvalue()), dict(network.named_parameters())
    for name in parameters:
        value = model.graph.initializers.pop(name)
        value.const_value = None
        model.graph.inputs.append(value)
    return model, {name: tensor.detach().numpy() for name, tensor in (batch | parameters).items()}


def _seconds(step: Callable[[], object]) -> float:
    time.sleep(_REST)
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def compare(name: str, threads: int, rounds: int) -> list[str]:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    network, batch = MODELS[name]()
    parameters = dict(network.train().named_parameters())
    model, feeds = exported(network, batch)
    session = gw.compile(gw.grad(model, list(parameters)), threads=threads)

    def in_pytorch() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(network(*batch.values()), list(parameters.values()))

    results = session.run(feeds)
    ours = np.concatenate([results[f"{name}_grad"].ravel() for name in parameters])
    theirs = torch.cat([gradient.ravel() for gradient in in_pytorch()]).numpy()
    difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    times = [(_seconds(lambda: session.run(feeds)), _seconds(in_pytorch)) for _ in range(rounds)]
    medians = [f"{statistics.median(column) * 1e3:.0f}" for column in zip(*times, strict=True)]
    return [name, *medians, f"{statistics.median(peer / own for own, peer in times):.2f}x", f"{difference:.0e}"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(MODELS), help="default: all")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=7)
    arguments = parser.parse_args(argv)
    warnings.simplefilter("error", gw.GraphweldWarning)
    names = [arguments.name] if arguments.name else MODELS
    lines = [compare(name, arguments.threads, arguments.rounds) for name in names]
    print(format_table(["model", "graphweld ms", "PyTorch ms", "ratio", "difference"], lines, "<>>>>"))


if __name__ == "__main__":
    main()
