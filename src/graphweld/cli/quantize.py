"""`graphweld quantize`."""

import argparse
import warnings
from pathlib import Path

import graphweld
from graphweld.cli import loading, options
from graphweld.report.table import format_table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="FILE", help="the ONNX file to write")
    add("--weight-bits", type=int, choices=[4, 8], help="quantize only the weights, with no data, for a language model")
    add("--block-size", type=int, choices=[16, 32, 64, 128, 256], default=32, help="for --weight-bits (default: 32)")
    add(
        "--accuracy-level",
        type=int,
        choices=range(5),
        default=4,
        help="for --weight-bits: 4 (default) allows 8-bit activations, and 0 keeps them as they are",
    )
    add(
        "--data",
        metavar="DIR_OR_NPZ",
        help="a folder with an .npz for each sample, or one .npz whose first axis runs over the samples "
        "(default: take ranges at run time)",
    )
    add("--method", choices=["auto", "minmax", "mse", "entropy", "percentile"], default="auto", help="for the ranges")
    add("--percentile", type=options.amount, default=99.99, metavar="P", help="for that method (default: 99.99)")
    add("--mode", choices=["smart", "full"], default="smart", help="where it pays (default), or wherever it can")
    add("--weights", choices=["per-channel", "per-tensor"], default="per-channel", help="default: per-channel")
    add("--activations", choices=["auto", "uint8", "int8"], default="auto", help="default: chosen for each tensor")
    add("--smoothing", type=_smoothing, default=True, metavar="auto|off|0..1", help="SmoothQuant (default: auto)")
    add("--no-bias-correction", action="store_true", help="leave the biases as they are")
    add(
        "--exclude",
        type=options.names,
        action="extend",
        default=[],
        metavar="A,B",
        help="node names, patterns of names and operator types to leave in float32",
    )
    add("--max-error", type=options.amount, metavar="E", help="keep layers in float32 until 1 - cosine is at most E")
    add("--validation", metavar="DIR_OR_NPZ", help="samples for --max-error (default: a quarter of --data)")
    add("--calibration", metavar="FILE", help="use this calibration table")
    add("--save-calibration", metavar="FILE", help="write the calibration table here")
    add("--threads", type=options.positive, metavar="N", help="default: as many as this process may use")
    add("--quiet", "-q", action="store_true", help="show no progress")


def main(arguments: argparse.Namespace) -> None:
    from graphweld.cli.progress import Progress
    from graphweld.quantization.data_files import DataFiles
    from graphweld.quantization.record import read_record

    _check_usage(arguments)
    if not Path(arguments.output).parent.is_dir():  # say so now, not after minutes of work
        raise graphweld.GraphweldError(f"cannot write {arguments.output}: its folder does not exist")
    model = loading.load_model(arguments, pin_shapes=True)
    feeds, validation = (
        None if path is None else DataFiles(path, model) for path in (arguments.data, arguments.validation)
    )
    plain = "method percentile mode weights activations smoothing exclude calibration save_calibration threads"
    plain += " weight_bits block_size accuracy_level"
    with Progress(" matrices" if arguments.weight_bits else " samples") as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "to hold max_error")  # the table below says it
        quantized = graphweld.quantize(
            model,
            feeds,
            arguments.max_error,
            validation=validation,
            bias_correction=not arguments.no_bias_correction,
            progress=None if arguments.quiet else progress.show,
            **{name: getattr(arguments, name) for name in plain.split()},
        )
    graphweld.save(quantized, arguments.output)
    record = read_record(quantized)
    assert record is not None
    print(f"Wrote {arguments.output}: {record.summary()}")
    if rows := [[layer.node, layer.operator, layer.reason] for layer in record.layers if layer.reason]:
        print(
            format_table(["left in float" if arguments.weight_bits else "left in f32", "operator", "why"], rows, "<<<")
        )


def _check_usage(arguments: argparse.Namespace) -> None:
    if arguments.weight_bits is not None and (arguments.data or arguments.validation or arguments.calibration):
        raise options.UsageError("--weight-bits takes no --data, --validation or --calibration")
    if arguments.max_error is not None and arguments.data is None and arguments.validation is None:
        raise options.UsageError("--max-error needs --data or --validation")
    if arguments.validation is not None and arguments.max_error is None:
        raise options.UsageError("--validation needs --max-error")
    if arguments.save_calibration is not None and arguments.data is None:
        raise options.UsageError("--save-calibration needs --data")
    if not 50 < arguments.percentile <= 100:
        raise options.UsageError("--percentile must be above 50 and at most 100")


def _smoothing(text: str) -> bool | float:
    if text in ("auto", "off"):
        return text == "auto"
    if (strength := options.amount(text)) > 1:
        raise argparse.ArgumentTypeError(f"expected auto, off or a number from 0 to 1, not {text!r}")
    return strength
