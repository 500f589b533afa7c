"""What `quantize` does when it is given `weight_bits`."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.copying import copy_model, share_opsets
from graphweld.graph.groups import KIND_KEY
from graphweld.graph.inlining import inline_functions
from graphweld.graph.names import make_names_unique
from graphweld.graph.opsets import obstacle_to_raising, update_opset
from graphweld.graph.ordering import put_in_order
from graphweld.graph.queries import is_read
from graphweld.quantization.exclusions import find_excluded
from graphweld.quantization.record import LayerRecord, Record, write_record
from graphweld.quantization.samples import Progress
from graphweld.quantization.weight_only.blocks import round_to_blocks
from graphweld.quantization.weight_only.rewriting import Rewriter
from graphweld.quantization.weight_only.sites import (
    Site,
    chooses_experts,
    find_site,
    importance_of,
    is_indexed_by_tokens,
)

CHOICES = {"weight_bits": (4, 8), "block_size": (16, 32, 64, 128, 256), "accuracy_level": (0, 1, 2, 3, 4)}
_SMALLEST_TABLE = 1 << 16


def quantize_weights(
    original: ir.Model,
    bits: int,
    block_size: int,
    accuracy_level: int,
    exclude: Iterable[str],
    threads: int,
    progress: Progress | None,
) -> ir.Model:
    """Other operators stay as they are, since ONNX Runtime needs its attention and norms whole to be fast."""
    for (name, choices), given in zip(CHOICES.items(), (bits, block_size, accuracy_level), strict=True):
        if isinstance(given, bool) or not isinstance(given, int | np.integer) or given not in choices:
            raise GraphweldError(f"{name} must be one of {', '.join(map(str, choices))}, not {given!r}")
    bits, block_size, model = int(bits), int(block_size), _plain_copy(original)
    excluded = find_excluded(original, model, exclude)
    matrices = _by_matrix(site for node in model.graph.all_nodes() if (site := find_site(node)) is not None)
    rewriter, layers = Rewriter(model, bits, block_size, int(accuracy_level)), []
    with ThreadPoolExecutor(threads) as pool:
        for done, sites in enumerate(matrices, 1):
            reasons = {site: _reason_to_leave(site, sites, block_size, excluded) for site in sites}
            error = None
            if chosen := [site for site in sites if not reasons[site]]:
                importance = next((found for site in chosen if (found := importance_of(site)) is not None), None)
                blocks = round_to_blocks(chosen[0].matrix(), bits, block_size, importance, pool)
                rewriter.replace(chosen, blocks)
                error = blocks.error
            for site, reason in reasons.items():
                precision = f"f{site.tensor.dtype.bitwidth}" if reason else f"int{bits}"
                layer = site.node.name or "", site.node.op_type, precision, None if reason else error, reason
                layers.append(LayerRecord(*layer))
            if progress is not None:
                progress("rounding weights", done, len(matrices))
    remove_dead_nodes(model.graph)
    replaced = {site.source for sites in matrices for site in sites if not is_read(site.source)}
    model.graph.inputs[:] = [value for value in model.graph.inputs if value not in replaced]
    remove_dead_nodes(model.graph)
    share_opsets(model)
    write_record(model, Record("blocks", 0, tuple(layers), block_size=block_size))
    if all(layer.reason for layer in layers):
        message = "nothing was quantized: no dense layer or embedding with float weights qualifies"
        warnings.warn(message, GraphweldWarning, stacklevel=3)
    return model


def _plain_copy(original: ir.Model) -> ir.Model:
    model = copy_model(original)
    for function in model.functions.values():
        function.metadata_props.pop(KIND_KEY, None)
    put_in_order(model.graph)
    make_names_unique(model.graph)
    inline_functions(model)
    if (obstacle := obstacle_to_raising(model)) is not None:
        raise GraphweldError(f"cannot quantize this model: {obstacle}")
    update_opset(model)
    if model.ir_version < 4:  # until then, every constant had to be an input too
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = 4
    return model


def _by_matrix(sites: Iterable[Site]) -> list[list[Site]]:
    """By content, since exporters often write a tied embedding twice, once transposed."""
    found: dict[tuple[tuple[int, ...], bytes], list[list[Site]]] = {}
    for site in sites:
        matrix = site.matrix()
        alike = found.setdefault((site.shape, matrix[0].tobytes()), [])
        same = next((group for group in alike if _is_same(site, group[0])), None)
        if same is None:
            alike.append([site])
        else:
            same.append(site)
    return [group for alike in found.values() for group in alike]


def _is_same(site: Site, other: Site) -> bool:
    is_one = site.source is other.source and site.transposed == other.transposed
    return is_one or np.array_equal(site.matrix(), other.matrix())


def _reason_to_leave(site: Site, readers: Sequence[Site], block_size: int, excluded: Collection[str]) -> str:
    depth, is_tied = site.shape[1], not all(reader.is_table for reader in readers)
    if site.node.name in excluded:
        return "excluded"
    if site.is_table and not is_tied and not is_indexed_by_tokens(site):
        return "not a table of tokens"
    if site.is_table and depth % block_size:
        return f"its rows of {depth} are not whole blocks"
    if 2 * depth < block_size or (not is_tied and site.tensor.size < _SMALLEST_TABLE):
        return "too small to gain"
    if not site.is_table and chooses_experts(site):
        return "it chooses experts"
    return "" if np.isfinite(site.matrix()).all() else "it holds NaN or infinity"
