"""An explanation as plain data. `--json` and the HTML page hold exactly these fields."""

from dataclasses import dataclass, field


@dataclass
class StepReport:
    """`reason` is why no better tier took the step, and `verdict` what limits its speed. Times are None if untimed."""

    nodes: list[str]
    operators: list[str]
    property: str | None
    kernel: str
    tier: str
    reason: str
    flops: int
    bytes: int
    quantization_error: float | None = None
    time_ms: float | None = None
    share: float | None = None
    gflops: float | None = None
    verdict: str = ""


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
    """`reads` and `step` are positions in `graph` and `steps`. `merged` names the nodes rewritten into this one.

    Nodes that a property grouped have the same `subgraph` number. Static regions do not count.
    """

    name: str
    operator: str
    shape: str
    reads: list[int]
    step: int | None = None
    subgraph: int | None = None
    merged: list[str] = field(default_factory=list)


@dataclass
class QuantizedLayer:
    node: str
    precision: str
    error: float | None
    reason: str


@dataclass
class Explanation:
    version: int
    model: str
    shapes: dict[str, list[int]]
    threads: int
    time_ms: float | None
    peak_gflops: float | None
    properties: list[PropertyReport]
    steps: list[StepReport]
    near_misses: list[NearMiss]
    quantization: list[QuantizedLayer]
    graph: list[GraphNode]
