"""An explanation as plain data. `--json` and the HTML page hold exactly these fields."""

from dataclasses import dataclass, field


@dataclass
class StepReport:
    """`name` is that of the node which does most of the work, or "(views)" or the like. Times are None if untimed.

    `flops`, `bytes` and the times cover all of a run's `calls`, which differ from 1 in a loop or a branch.
    `reason` is why no better tier took the step, and `verdict` what limits its speed. That `limit` is "arithmetic",
    "memory", "overhead" or a slow tier, and `utilization` is the part of it that the step reaches.
    """

    name: str
    nodes: list[str]
    operators: list[str]
    property: str | None
    kernel: str
    tier: str
    reason: str = ""
    precision: str | None = None
    shapes: str = ""
    flops: int = 0
    bytes: int = 0
    calls: int = 1
    quantization_error: float | None = None
    time_ms: float | None = None
    quartiles_ms: list[float] | None = None
    share: float | None = None
    gflops: float | None = None
    limit: str | None = None
    utilization: float | None = None
    verdict: str = ""


@dataclass
class NodeReport:
    """What became of a node of the user's file. Its `fate` is "runs", "folded" or "removed", and `story` says how.

    `steps`, `graph` and `near_misses` are positions in the explanation's lists of those names, the main one first.
    `replaces` names the nodes that were merged into this one before the file was written.
    """

    name: str
    operator: str
    fate: str
    story: str
    steps: list[int] = field(default_factory=list)
    graph: list[int] = field(default_factory=list)
    near_misses: list[int] = field(default_factory=list)
    replaces: list[str] = field(default_factory=list)


@dataclass
class PropertyReport:
    """`taken` has the nodes of each match. `share` is that of the steps whose kernels the property grouped."""

    name: str
    taken: list[list[str]] = field(default_factory=list)
    near_misses: int = 0
    share: float | None = None
    note: str = ""


@dataclass
class NearMiss:
    property: str
    nodes: list[str]
    reason: str


@dataclass
class GraphNode:
    """A node after rewriting. `reads` and `step` are positions in `graph` and `steps`.

    `name` and `merged` are the user's nodes that it stands for. One that stands for none says who it was `added_by`.
    Nodes that a property grouped have the same `subgraph` number. Static regions do not count.
    """

    name: str
    operator: str
    shape: str
    reads: list[int]
    step: int | None = None
    subgraph: int | None = None
    merged: list[str] = field(default_factory=list)
    added_by: str | None = None


@dataclass
class QuantizedLayer:
    """`step` is the position of the step that runs it."""

    node: str
    precision: str
    error: float | None
    reason: str
    step: int | None = None


@dataclass
class Advice:
    """One option that was tried. `gain` is its speed over the present one, and the errors are those of its outputs.

    `outcome` is "faster", "no gain", "too lossy" or "not measured". `note` has a caveat, or why it was not measured.
    """

    title: str
    command: str
    outcome: str
    note: str = ""
    time_ms: float | None = None
    gain: float | None = None
    gain_quartiles: list[float] | None = None
    relative_error: float | None = None
    cosine_error: float | None = None


@dataclass
class Explanation:
    """`peaks` has the measured GFLOP/s of each precision in use, and `peak_gflops` that of float32."""

    version: int
    model: str
    shapes: dict[str, list[int]]
    threads: int
    summary: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    advice: list[Advice] | None = None
    time_ms: float | None = None
    quartiles_ms: list[float] | None = None
    peak_gflops: float | None = None
    peaks: dict[str, float] = field(default_factory=dict)
    memory_gb_per_s: float | None = None
    properties: list[PropertyReport] = field(default_factory=list)
    steps: list[StepReport] = field(default_factory=list)
    nodes: list[NodeReport] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    quantization: list[QuantizedLayer] = field(default_factory=list)
    graph: list[GraphNode] = field(default_factory=list)
