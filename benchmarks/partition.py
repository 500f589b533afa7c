"""Times `ByOpName` on large graphs in which 1% of the nodes are unsupported, with torch.fx's partitioner beside it.

    python benchmarks/partition.py [--sizes 1000 10000 100000] [--torch-seconds 30]

graphweld's time is all of `graphweld.partition`: copying the model, finding the groups and making their functions.
torch.fx's is only that of proposing groups. It is left out if PyTorch is not installed.
"""

import argparse
import gc
import importlib.util
import random
import time
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

import graphweld as gw

SUPPORTED = ("Add", "Relu")
UNSUPPORTED = "Cos"
UNSUPPORTED_SHARE = 0.01
# How far back a node's second operand may lie, as with the skip connections of a real network.
REACH = 8

# An operator type and its operands for each node. Operand 0 is the input, and node n makes operand n + 1.
Plan = list[tuple[str, list[int]]]


class Supported(gw.Selector):
    """The same choice as a stateful selector, which takes the general search and not the sweep."""

    def select(self, node: ir.Node) -> bool:
        return node.op_type in SUPPORTED

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return self.select(producer)

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        return self.select(consumer)


class Stateful(gw.Property):
    def create_selector(self) -> gw.Selector:
        return Supported()


def random_plan(size: int) -> Plan:
    rng = random.Random(0)
    plan: Plan = []
    for latest in range(size):
        if rng.random() < UNSUPPORTED_SHARE:
            plan.append((UNSUPPORTED, [latest]))
        elif rng.random() < 0.5:
            plan.append(("Relu", [latest]))
        else:
            plan.append(("Add", [latest, max(0, latest - rng.randint(1, REACH))]))
    return plan


def fewest_groups(plan: Plan) -> int:
    """No partition can have fewer groups than the worst path has runs of supported nodes."""
    runs, supported = [0], [False]
    for op_type, operands in plan:
        supported.append(op_type in SUPPORTED)
        runs.append(max(runs[operand] + (supported[-1] and not supported[operand]) for operand in operands))
    return max(runs)


def to_onnx(plan: Plan) -> onnx.ModelProto:
    nodes = [
        helper.make_node(op_type, [f"v{operand}" for operand in operands], [f"v{index + 1}"], name=f"node{index}")
        for index, (op_type, operands) in enumerate(plan)
    ]
    ends = [[helper.make_tensor_value_info(f"v{index}", onnx.TensorProto.FLOAT, [4])] for index in (0, len(plan))]
    graph = helper.make_graph(nodes, "random", *ends)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def timed(job: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Return the best processor time in seconds, and the last result."""
    times = []
    for _ in range(repeats):
        result = None
        gc.collect()
        start = time.process_time()
        result = job()
        times.append(time.process_time() - start)
    return min(times), result


def time_graphweld(plan: Plan, repeats: int) -> list[str]:
    proto = to_onnx(plan)
    reading, model = timed(lambda: ir.from_proto(proto), repeats)
    by_name, groups = timed(lambda: len(gw.partition(model, [gw.ByOpName(SUPPORTED)]).functions), repeats)
    stateful, its_groups = timed(lambda: len(gw.partition(model, [Stateful()]).functions), 1)
    return [
        f"{reading:.2f} s",
        f"{by_name:.2f} s ({groups})",
        f"{by_name / reading:.1f}x",
        f"{stateful:.2f} s ({its_groups})",
    ]


def time_torch(plan: Plan) -> tuple[float, int]:
    import torch
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    targets = {"Add": torch.add, "Relu": torch.relu, UNSUPPORTED: torch.cos}
    graph = torch.fx.Graph()
    values = [graph.placeholder("x")]
    for op_type, operands in plan:
        values.append(graph.call_function(targets[op_type], tuple(values[operand] for operand in operands)))
    graph.output(values[-1])
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    support = create_op_support(lambda _, node: node.target in (torch.add, torch.relu))
    return timed(lambda: len(CapabilityBasedPartitioner(module, support, True).propose_partitions()), 1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 2000, 4000, 10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--torch-seconds", type=float, default=30, help="skip torch.fx where it would take longer")
    settings = parser.parse_args(arguments)

    time_graphweld(random_plan(10), 1)  # graphweld imports its modules on first use
    rows = []
    for size in sorted(settings.sizes):
        plan = random_plan(size)
        rows.append((plan, [f"{size:,}", str(fewest_groups(plan)), *time_graphweld(plan, settings.repeats)]))

    # PyTorch comes last, as its millions of objects would slow the garbage collector down for the others.
    print("| nodes | fewest groups | `from_proto` | `ByOpName` (groups) | ratio | stateful selector | torch.fx |")
    print("| --- " * 7 + "|")
    has_torch = importlib.util.find_spec("torch") is not None
    cost = 0.0  # in seconds per node squared
    for plan, cells in rows:
        if has_torch and cost * len(plan) ** 2 < settings.torch_seconds:
            seconds, groups = time_torch(plan)
            cost = seconds / len(plan) ** 2
            cells.append(f"{seconds:.2f} s ({groups})")
        else:
            cells.append("not run")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
