"""Tests a property's kernels against the bodies of their groups."""

import os
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import onnx_ir as ir

from graphweld.errors import GraphweldWarning
from graphweld.graph.copying import copy_model
from graphweld.graph.opening import open_static_regions
from graphweld.partitioner import has_plugin
from graphweld.report.difference import difference
from graphweld.report.samples import sample_feeds
from graphweld.runtime.compiler import compile, partition

_THREAD_COUNTS = 1, 3


def check_kernels(model: Any, backend: Any, *feeds: Mapping[str, Any], tolerance: float = 1e-5) -> None:
    """Raise AssertionError unless each group that has a kernel of its own gives what its body gives in NumPy.

    Without `feeds`, the inputs are seeded. `tolerance` is relative to the largest value of each output. Every buffer
    has guard pages, so a kernel that reads or writes out of bounds ends the process with a segmentation fault.
    """
    parted = partition(model, backend)
    open_static_regions(parted)
    groups = [node for node in parted.graph if has_plugin(parted, node)]
    if not groups:
        raise AssertionError("the backend made no group that has a kernel of its own")
    makers = {str(value.name): node for node in groups for value in node.outputs}
    settings: dict[str, Any] = {"backend": [], "outputs": list(makers), "disable": ["native"]}
    every = feeds or [sample_feeds(parted)]
    with compile(_without_kernels(parted), **settings) as bodies:
        expected = [bodies.run(one) for one in every]
    for threads in _THREAD_COUNTS:
        with compile(parted, threads=threads, **settings) as session, warnings.catch_warnings():
            warnings.simplefilter("error", GraphweldWarning)
            steps = session.placement()
            if sum(step.tier in ("plugin", "delegate") for step in steps) < len(groups):
                reasons = dict.fromkeys(step.reason for step in steps if step.property and step.reason)
                raise AssertionError(f"a kernel declined its group: {'; '.join(reasons)}")
            for one, right in zip(every, expected, strict=True):
                try:
                    with mock.patch.dict(os.environ, GRAPHWELD_GUARD="1"):
                        results = session.run(one)
                except GraphweldWarning as warning:
                    raise AssertionError(f"a kernel declined its inputs: {warning}") from None
                for name, node in makers.items():
                    if (gap := difference(results, {name: right[name]}).relative) > tolerance:
                        raise AssertionError(f"{name!r} of {node.name!r} differs from its body's by {gap:.3g}")


def _without_kernels(model: ir.Model) -> ir.Model:
    plain = copy_model(model)
    for function in plain.functions.values():
        function.meta.clear()
    return plain
