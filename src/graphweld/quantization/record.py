"""The account of its own making that a quantized model carries in its metadata, for `explain` and the command line."""

import dataclasses
import json
from dataclasses import dataclass

import onnx_ir as ir

_KEY = "graphweld.quantization"
_VERSION = 1


@dataclass(frozen=True)
class LayerRecord:
    """`error` is the norm of what quantizing this layer alone does to its product, over the norm of the product.

    Without samples it is the same ratio for the weights. `reason` says why a layer stayed in float32.
    """

    node: str
    operator: str
    precision: str
    error: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class Record:
    """`held_out_error` is what the accuracy guard measured last, if it ran. `block_size` is for weights alone."""

    method: str
    samples: int
    layers: tuple[LayerRecord, ...]
    held_out_error: float | None = None
    block_size: int | None = None

    def summary(self) -> str:
        if self.block_size is not None:
            precisions = [layer.precision for layer in self.layers if not layer.reason]
            weights = f"{precisions[0]} weights" if precisions else "weights"
            return f"{len(precisions)} of {len(self.layers)} layers have {weights} in blocks of {self.block_size}"
        quantized = sum(layer.precision == "int8" for layer in self.layers)
        ranges = f"{self.method} ranges from {self.samples} samples" if self.samples else "ranges taken at run time"
        guard = "" if self.held_out_error is None else f"; error on held-out samples {self.held_out_error:.3g}"
        return f"{quantized} of {len(self.layers)} layers in int8, with {ranges}{guard}"


def write_record(model: ir.Model, record: Record) -> None:
    model.metadata_props[_KEY] = json.dumps({"version": _VERSION} | dataclasses.asdict(record))


def read_record(model: ir.Model) -> Record | None:
    """Return None for a model that graphweld did not quantize, or whose record this release cannot read."""
    try:
        stored = json.loads(model.metadata_props[_KEY])
        if stored["version"] != _VERSION:
            return None
        layers = tuple(
            LayerRecord(
                str(layer["node"]),
                str(layer["operator"]),
                str(layer["precision"]),
                _optional_float(layer["error"]),
                str(layer["reason"]),
            )
            for layer in stored["layers"]
        )
        error, block_size = _optional_float(stored["held_out_error"]), stored.get("block_size")
        return Record(str(stored["method"]), int(stored["samples"]), layers, error, block_size and int(block_size))
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _optional_float(number: float | None) -> float | None:
    return None if number is None else float(number)
