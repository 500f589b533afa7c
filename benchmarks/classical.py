"""Races ONNX Runtime on models of scikit-learn, LightGBM and XGBoost, each exported with its converter's defaults.

Both engines are called through `InferenceSession.run`, so the times include the lists of dicts that classifiers give.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import onnx

from graphweld.cli.options import positive
from graphweld.report.table import format_table

_FEATURES, _TRAINING_ROWS = 20, 5000
_TURN, _REST = 0.05, 0.03  # seconds. In the rest, the other engine's threads stop spinning
_session: Any = None


def table(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and three classes, with some noise."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, _FEATURES), np.float32)
    return x, np.digitize(x[:, :8].sum(axis=1) + 2 * x[:, 8] * x[:, 9] + random.standard_normal(rows), [-1.5, 1.5])


def from_scikit_learn(module: str, name: str, **settings: Any) -> onnx.ModelProto:
    import skl2onnx
    import sklearn

    x, y = table(_TRAINING_ROWS, 0)
    estimator = getattr(getattr(sklearn, module), name)(random_state=0, **settings)
    return skl2onnx.to_onnx(estimator.fit(x, y), x[:1])


def from_booster(library: str, name: str, **settings: Any) -> onnx.ModelProto:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = table(_TRAINING_ROWS, 0)
    estimator = getattr(importlib.import_module(library), name)(n_estimators=100, n_jobs=1, **settings).fit(
        x, y.clip(max=1)
    )
    convert = getattr(onnxmltools, f"convert_{library}")
    return convert(estimator, initial_types=[("X", FloatTensorType([None, _FEATURES]))])


MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "forest": lambda: from_scikit_learn("ensemble", "RandomForestClassifier"),
    "boosting": lambda: from_scikit_learn("ensemble", "GradientBoostingRegressor"),
    "lightgbm": lambda: from_booster("lightgbm", "LGBMClassifier", verbose=-1),
    "xgboost": lambda: from_booster("xgboost", "XGBClassifier"),
    "logistic": lambda: from_scikit_learn("linear_model", "LogisticRegression"),
    "perceptron": lambda: from_scikit_learn("neural_network", "MLPClassifier", early_stopping=True),
}


def _open(name: str, model: bytes, threads: int) -> None:
    """In the engine's own process."""
    global _session
    engine = importlib.import_module(name)
    options = engine.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    _session = engine.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _turn(rows: int) -> tuple[float, np.ndarray]:
    """The median seconds of a run, and an answer. The rows change, or the CPU would learn each tree's jumps."""
    time.sleep(_REST)
    feeds = [{"X": table(rows, seed)[0]} for seed in range(1, 9)]
    answer, times, deadline = _session.run(None, feeds[0])[0], [], time.perf_counter() + _TURN
    while not times or time.perf_counter() < deadline:
        feed, began = feeds[len(times) % len(feeds)], time.perf_counter()
        _session.run(None, feed)
        times.append(time.perf_counter() - began)
    return statistics.median(times), answer


def compare(model: bytes, sizes: list[int], threads: int, rounds: int) -> Iterator[list[str]]:
    """For each number of rows, the time of each engine and the median of the rounds' ratios."""
    spawning = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawning, _open, ("graphweld", model, threads)) as first,
        ProcessPoolExecutor(1, spawning, _open, ("onnxruntime", model, threads)) as second,
    ):
        for rows in sizes:
            turns = [[process.submit(_turn, rows).result() for process in (first, second)] for _ in range(rounds)]
            np.testing.assert_allclose(*(answer for _, answer in turns[0]), atol=1e-4)
            ours, theirs = np.array([[seconds * 1e6 for seconds, _ in pair] for pair in turns]).T
            yield [str(rows), f"{np.median(ours):.1f}", f"{np.median(theirs):.1f}", f"{np.median(theirs / ours):.2f}x"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(MODELS), help="default: all")
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 1000])
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=9)
    arguments, lines = parser.parse_args(argv), []
    for name in [arguments.name] if arguments.name else MODELS:
        model = MODELS[name]().SerializeToString()
        lines += [[name, *line] for line in compare(model, arguments.rows, arguments.threads, arguments.rounds)]
    print(format_table(["model", "rows", "graphweld µs", "onnxruntime µs", "ratio"], lines, "<>>>>"))


if __name__ == "__main__":
    main()
