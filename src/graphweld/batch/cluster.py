"""Joins a Ray cluster, or starts a private one on this machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from unittest import mock

from graphweld.errors import GraphweldError


@contextlib.contextmanager
def connect(address: str | None, cores: int) -> Iterator[None]:
    """Enter this before anything imports `ray`, which reads its environment on import."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Otherwise every job prints an alarming note on where Ray Data keeps the arguments of its own actors.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this keeps Ray on loopback

    import ray

    try:
        if address is None:
            # Even without the dashboard and usage reports, Ray starts a server that probes the metadata addresses
            # of three clouds. No setting turns it off, and a job does not need it.
            with mock.patch.object(ray._private.node.Node, "start_api_server", create=True):
                ray.init(
                    "local", num_cpus=cores, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
                )
        else:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises the base class too
        action = "start Ray" if address is None else f"join the Ray cluster at {address}"
        raise GraphweldError(f"cannot {action}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
