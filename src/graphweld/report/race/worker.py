"""The process that holds one engine. It reads requests and writes answers, one line of JSON each."""

import ctypes
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from graphweld.formats.arrays import read_arrays, write_arrays
from graphweld.report.race.engines import ENGINES
from graphweld.system.imports import import_modules

_SET_PARENT_DEATH_SIGNAL = 1


def _serve(requests: Iterator[dict[str, Any]]) -> Iterator[Any]:
    start = next(requests)
    import_modules(start["imports"])
    feeds = [dict(read_arrays(path)) for path in start["feeds"]]
    engine = ENGINES[start["engine"]](start["model"], start["settings"], feeds)
    for inputs, path in zip(feeds, start["outputs"], strict=True):
        write_arrays(path, engine.named(engine.run(inputs)))
    gc.collect()
    gc.freeze()
    yield engine.facts
    for request in requests:
        engine.run(feeds[0])  # the others have had the caches, and the thread pool is asleep
        times: list[float] = []
        deadline = time.perf_counter() + request["seconds"]
        while not times or time.perf_counter() < deadline:
            began = time.perf_counter()
            for inputs in feeds:
                engine.run(inputs)
            times.append(time.perf_counter() - began)
        yield times


def main() -> None:
    if sys.platform == "linux":  # a paused process would never notice that the race is gone
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an engine prints must not be taken for an answer
    try:
        for answer in _serve(map(json.loads, sys.stdin)):
            print(json.dumps({"answer": answer}), file=answers, flush=True)
    except Exception as error:
        print(json.dumps({"error": str(error).strip() or type(error).__name__}), file=answers, flush=True)


if __name__ == "__main__":
    main()
