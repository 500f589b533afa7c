"""The suite's models and inputs."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.report.samples import sample_feeds


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]
    shortest: int | None = None  # if given, the rows are padded, with lengths spread evenly from this one up

    def feeds(self, model: ir.Model) -> dict[str, np.ndarray]:
        feeds = sample_feeds(model, {value.name: self.shape for value in model.graph.inputs})
        if self.shortest is not None:
            rows, longest = self.shape
            real = np.arange(longest) < np.linspace(self.shortest, longest, rows).round()[:, None]
            feeds = {name: array * real for name, array in feeds.items()}
        return feeds


IMAGE = (1, 3, 224, 224)
WORKLOADS = {
    "resnet50": Workload("resnet50", IMAGE),
    "resnet18": Workload("resnet18", IMAGE),
    "mobilenetv2": Workload("mobilenetv2", IMAGE),
    "vit": Workload("vit", IMAGE),
    "minilm-1x16": Workload("minilm", (1, 16)),
    "minilm-1x128": Workload("minilm", (1, 128)),
    "minilm-16x128": Workload("minilm", (16, 128)),
    "bert-1x128": Workload("bert", (1, 128)),
    "bert-1x384": Workload("bert", (1, 384)),
    "gpt2-1x128": Workload("gpt2", (1, 128)),
    "sst2-16x128": Workload("sst2", (16, 128), shortest=8),
}
