"""Takes a graph from Dynamo, and returns what runs it.

AOTAutograd first takes the mutation out of the graph, and puts it back around each call.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

from graphweld.errors import GraphweldError, warn
from graphweld.formats.pytorch import require_exporter
from graphweld.pytorch.piece import Piece
from graphweld.pytorch.rewrites import REWRITES
from graphweld.pytorch.splitting import split
from graphweld.pytorch.weights import Sessions
from graphweld.runtime.settings import new_store

_OPTIONS = ("freeze", "precision", "threads")


class _NeedsGradients(Exception):
    pass


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    require_exporter()
    settings = {"threads": torch.get_num_threads(), "precision": "f32", **(options or {})}
    if unknown := settings.keys() - set(_OPTIONS):
        raise GraphweldError(f"there is no option {min(unknown)!r}: the known ones are {', '.join(_OPTIONS)}")
    if not isinstance(freeze := settings.pop("freeze", False), bool):
        raise GraphweldError(f"option 'freeze' must be True or False, not {freeze!r}")
    new_store(settings["threads"], settings["precision"], False, ())  # checks them
    settings["tune"] = (mode or "").startswith("max-autotune")
    sessions = functools.partial(Sessions, freeze=freeze, settings=settings)

    def compile_for_inference(functional: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(split(functional, _weights(functional), functools.partial(Piece, sessions)).forward)

    try:
        results = module.graph.output_node().all_input_nodes
        if torch.is_grad_enabled() and any(map(_has_gradient, results)):
            raise _NeedsGradients
        lower = aot_autograd(inference_compiler=compile_for_inference, fw_compiler=_refuse, decompositions=REWRITES)
        return lower(module, examples)
    except _NeedsGradients:
        warn("this call needs gradients, so it stays in PyTorch. For inference, call the model under torch.no_grad()")
        return module.forward


def _has_gradient(node: fx.Node) -> bool:
    return node.op != "placeholder" and getattr(node.meta.get("example_value"), "requires_grad", False)


def _refuse(*_: object) -> Any:
    raise _NeedsGradients


def _weights(module: fx.GraphModule) -> set[fx.Node]:
    """Parameters and buffers arrive as inputs. Those that the graph writes into are no weights."""
    facts, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    assert facts is not None, "AOTAutograd sets it before it calls a compiler"
    inputs = inputs[len(facts.tokens) :]
    constants = set(module.graph.find_nodes(op="get_attr"))
    if len(inputs) != len(facts.input_info):  # tensor subclasses were taken apart
        return constants
    return constants | {inputs[at] for at in facts.static_input_indices if not facts.input_info[at].mutates_data}
