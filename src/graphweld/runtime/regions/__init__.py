"""Turns lowered nodes into native segments, and leaves the rest to the host."""

from graphweld.runtime.host import HostNode
from graphweld.runtime.regions.segment import Segment
from graphweld.runtime.regions.split import split

__all__ = ["HostNode", "Segment", "split"]
