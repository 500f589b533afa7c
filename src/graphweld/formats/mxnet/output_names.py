"""What the outputs of a symbol's nodes are called."""

import re

from graphweld.formats.mxnet.symbol import Entry, Symbol, SymbolNode

# What MXNet appends to a node's name, for the operators whose outputs are neither "output" nor numbered.
_SUFFIXES = (
    (r"_sg_(mkldnn|onednn)_conv", "output output_min output_max"),
    (r"_sg_.*|_(contrib|npx)_quantized_.*", "output min_output max_output"),
    (r".*(BatchNorm|batch_norm).*", "output mean var"),
    (r"(Layer|Group)Norm|_npx_(layer|group)_norm", "output mean std"),
    (r"RNN|_npx_rnn", "output state_output statecell_output"),
    (r".*Proposal", "output score"),
    (r"make_loss", "loss"),
    (r"_npi_var", "var"),
    (r"_npi_std", "std"),
    (r"_npi_(concatenate|hstack|matmul)", "out"),
    (r"(_npi_)?(sort|topk)|.*box_(nms|non_maximum_suppression)|_(npx_)?(foreach|while_loop|cond)", "output0"),
)
_NUMBERED = re.compile(r"output(0|[1-9][0-9]{0,8})?")


def _suffixes(node: SymbolNode) -> list[str]:
    if node.op.startswith("_CachedOp") and node.subgraphs:
        return [_cached_name(node.subgraphs[0], place) for place in range(len(node.subgraphs[0].heads))]
    return next((suffixes.split() for pattern, suffixes in _SUFFIXES if re.fullmatch(pattern, node.op)), [])


def _cached_name(body: Symbol, place: int) -> str:
    """A cached operator's outputs are named for its body's. MXNet copies one that the body gives again."""
    head = body.heads[place]
    node, repeats = body.nodes[head.node], body.heads[:place].count(head)
    return f"{node.name}_copy{repeats - 1}_output" if repeats else names_of(node, head.output, head.output > 0)[0]


def names_of(node: SymbolNode, position: int, has_several: bool) -> list[str]:
    """The name in MXNet's `list_outputs()` if it is a special one, and the regular ones."""
    suffixes = _suffixes(node)[position : position + 1]
    suffixes += [f"output{position}"] * (has_several or "num_outputs" in node.attributes) + ["output"] * (position == 0)
    return [f"{node.name}_{suffix}" for suffix in dict.fromkeys(suffixes)]


def head_names(symbol: Symbol) -> list[str]:
    several = {entry.node for node in symbol.nodes for entry in node.inputs if entry.output}
    several.update(head.node for head in symbol.heads if head.output)
    names = []
    for index, output in symbol.heads:
        node = symbol.nodes[index]
        names.append(f"{node.name}_output{output if index in several or 'num_outputs' in node.attributes else ''}")
    return names


def find_output(symbol: Symbol, name: str) -> Entry | None:
    """The first variable or output of this name. Whether its node has that many shows when it is translated."""
    for index, node in symbol.live().items():
        if node.is_variable:
            if name == node.name:
                return Entry(index, 0)
        elif name.startswith(f"{node.name}_"):
            suffix, special = name.removeprefix(f"{node.name}_"), _suffixes(node)
            if suffix in special:
                return Entry(index, special.index(suffix))
            if match := _NUMBERED.fullmatch(suffix):
                return Entry(index, int(match[1] or 0))
    return None
