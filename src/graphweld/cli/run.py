"""`graphweld run`."""

import argparse
from typing import Any

from graphweld.cli import loading, options
from graphweld.report.table import format_inputs, format_shape, format_table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_feeds(parser)
    parser.add_argument("--output", "-o", metavar="FILE", help="write the outputs here, as .npz")
    options.add_session(parser)


def main(arguments: argparse.Namespace) -> None:
    from graphweld.formats.arrays import flatten, write_arrays

    model = None if loading.is_compiled(arguments) else loading.load_model(arguments)
    feeds = loading.read_feeds(arguments, model)
    with loading.open_session(arguments, model) as session, loading.blaming_seeded_data(arguments, feeds):
        outputs = session.run(feeds)
    if arguments.output is not None:
        write_arrays(arguments.output, outputs)
    if arguments.input is None and feeds:
        print("Seeded inputs:", format_inputs(feeds))
    rows = [[name, format_shape(array.shape), array.dtype, _summarize(array)] for name, array in flatten(outputs)]
    print(format_table(["output", "shape", "type", "values"], rows, "<<<<"))


def _summarize(array: Any) -> str:
    import numpy as np

    if array.size <= 4 or array.dtype.kind not in "biuf":
        return ", ".join(map(str, array.flat[:4])) + (", ..." if array.size > 4 else "")
    finite = array[np.isfinite(array)].astype(np.float64)
    parts = [f"min {finite.min():.5g}, mean {finite.mean():.5g}, max {finite.max():.5g}"] if finite.size else []
    if finite.size < array.size:
        parts.append(f"{array.size - finite.size} NaN or infinite")
    return ", ".join(parts)
