"""Whatever a selector does, the result is acyclic, valid, and computes the same."""

import hashlib
import random

import pytest

import graphweld as gw
from graphweld.partitioner import search
from graphweld.partitioner.sweep import sweep
from tests.partitioner.support import checked, groups_of, rule, serialize, vectors

UNARY = ("Sin", "Cos", "Tanh", "Neg")
BINARY = ("Add", "Sub", "Max")


def random_model(rng, size):
    values, lines = ["x"], ["yes = Constant<value = bool {1}>()"]
    reach = rng.choice([2, 5, size])
    for index in range(size):
        first, second = rng.choice(values[-reach:]), rng.choice(values[-reach:])
        draw = rng.random()
        if draw < 0.05:
            branches = [f"b () => (float[4] in{index}) {{ in{index} = Neg({name}) }}" for name in (first, second)]
            lines.append(f"v{index} = If(yes) <then_branch = {branches[0]}, else_branch = {branches[1]}>")
        elif draw < 0.45:
            lines.append(f"v{index} = {rng.choice(UNARY)}({first})")
        else:
            lines.append(f"v{index} = {rng.choice(BINARY)}({first}, {second})")
        values.append(f"v{index}")
    return vectors(" ".join(lines), " ".join(dict.fromkeys([values[-1], *rng.sample(values[1:], 3)])))


class Fickle(gw.Selector):
    """Answers at random, changes its mind, and has a budget that `reset` restores."""

    def __init__(self, rng):
        self.rng = rng
        self.odds = rng.choice([0.3, 0.7, 1.0])
        self.kept = rng.choice([0.5, 0.9, 1.0])
        self.reset()

    def reset(self):
        self.budget = self.rng.choice([2, 8, 100])

    def select(self, node):
        return self.rng.random() < 0.6

    def select_input(self, node, other):
        self.budget -= 1
        return self.budget >= 0 and self.rng.random() < self.odds

    select_output = select_input

    def filter(self, nodes):
        return [node for node in reversed(nodes) if self.rng.random() < self.kept]


def random_property(rng):
    names = rng.sample([*UNARY, *BINARY, "If"], rng.randint(2, 7))
    draw = rng.random()
    if draw < 0.2:
        return gw.ByOpName(names, connected=rng.random() < 0.5, recursive=rng.random() < 0.5)
    if draw < 0.4:
        grow = gw.Grow(lambda node: node.op_type in names, upstream=rng.random() < 0.5, shared=rng.random() < 0.5)
        return rule(lambda: gw.Chain(grow))

    def create_node(self, subgraph):
        rng.shuffle(subgraph.inputs)
        rng.shuffle(subgraph.outputs)
        call = gw.Property.create_node(self, subgraph)
        return call if rng.random() < 0.8 else None

    return rule(lambda: Fickle(rng), create_node, recursive=rng.random() < 0.5)


def random_case(seed):
    rng = random.Random(seed)
    return random_model(rng, rng.randint(5, 40)), [random_property(rng) for _ in range(rng.randint(1, 3))]


def digest():
    return hashlib.sha256(b"".join(serialize(gw.partition(*random_case(seed))) for seed in range(12))).hexdigest()


@pytest.mark.parametrize("seed", range(80))
def test_random_selectors_on_random_graphs(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(search, "_FIRST_CHECK", 3)
    model, backend = random_case(seed)
    grouped = " ".join(groups_of(checked(model, backend))).split()
    assert len([name for name in grouped if name.startswith("v")]) == len({n for n in grouped if n.startswith("v")})


def is_acyclic(producers, groups):
    owner = list(range(len(producers)))
    for group in groups:
        for member in group:
            owner[member] = group[0]
    waiting = {vertex: set() for vertex in owner}
    for node, sources in enumerate(producers):
        waiting[owner[node]].update(owner[source] for source in sources if owner[source] != owner[node])
    while ready := {vertex for vertex, sources in waiting.items() if not sources}:
        waiting = {vertex: sources - ready for vertex, sources in waiting.items() if vertex not in ready}
    return not waiting


def random_dag(seed):
    rng = random.Random(seed)
    reach, share = rng.choice([3, 10, 60]), rng.choice([0.5, 0.8, 0.95])
    earlier = [range(max(0, node - reach), node) for node in range(60)]
    producers = [rng.sample(nodes, min(len(nodes), rng.randint(0, 3))) for nodes in earlier]
    return producers, [rng.random() < share for _ in producers]


@pytest.mark.parametrize("seed", range(40))
def test_no_two_touching_groups_of_a_sweep_could_be_merged(seed):
    producers, accepted = random_dag(seed)
    groups = sweep(producers, accepted, connected=True)
    assert sorted(node for group in groups for node in group) == [node for node in range(60) if accepted[node]]
    assert is_acyclic(producers, groups)
    for first in groups:
        for second in groups:
            if first is not second and any(source in first for node in second for source in producers[node]):
                others = [group for group in groups if group is not first and group is not second]
                assert not is_acyclic(producers, [first + second, *others])


@pytest.mark.parametrize("seed", range(20))
def test_an_unconnected_sweep_makes_as_many_groups_as_the_worst_path_has_runs(seed):
    producers, accepted = random_dag(seed)
    runs = []
    for node, sources in enumerate(producers):
        through = [runs[source] + (accepted[node] and not accepted[source]) for source in sources]
        runs.append(max(through, default=int(accepted[node])))
    groups = sweep(producers, accepted, connected=False)
    assert is_acyclic(producers, groups)
    assert len(groups) == max(runs)
