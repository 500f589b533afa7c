"""`graphweld generate`."""

import argparse
import sys

import graphweld
from graphweld.cli import options
from graphweld.report.table import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a language model's folder or hf:OWNER/REPO, or the model's file in one")
    add("--prompt", "-p", required=True, metavar="TEXT", help="- reads it from standard input")
    add("--file", metavar="NAME", help="which of the folder's models, such as onnx/model_q4.onnx")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message, for the chat template")
    form.add_argument("--no-chat", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--max-tokens", "-n", type=options.count, default=512, metavar="N", help="default: 512")
    add(
        "--temperature", type=options.amount, metavar="T", help="default: 0, which is greedy; 1 with --top-k or --top-p"
    )
    add("--top-k", type=options.positive, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=options.amount, metavar="P", help="sample from the fewest tokens whose probabilities reach P")
    add("--seed", type=options.count, metavar="N", help="for sampling (default: a new one each time)")
    add("--cache", choices=["float32", "float16"], default="float32", help="default: float32")
    add(
        "--guess",
        choices=["auto", "always", "never"],
        default="auto",
        help="guess ahead from repeated text (default: auto, where that leaves the text unchanged)",
    )
    add("--threads", type=options.positive, metavar="N", help="default: as many as this process may use")
    add("--quiet", "-q", action="store_true", help="do not report the speed")


def main(arguments: argparse.Namespace) -> None:
    if arguments.top_p is not None and not 0 < arguments.top_p <= 1:
        raise options.UsageError("--top-p must be above 0 and at most 1")
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    messages = [{"role": "system", "content": arguments.system}, {"role": "user", "content": text}]
    plain = "file max_tokens temperature top_k top_p seed cache guess threads"
    generation = graphweld.generate(
        arguments.folder,
        text if arguments.system is None else messages,
        chat=False if arguments.no_chat else None,
        **{name: getattr(arguments, name) for name in plain.split()},
    )
    on_terminal = sys.stdout.isatty()
    try:
        for piece in generation:
            print(_harmless(piece) if on_terminal else piece, end="", flush=True)
    finally:
        if generation.tokens:
            print(flush=True)
    if not arguments.quiet:
        guessed = f", {generation.guessed:,} guessed ahead" if generation.guessed else ""
        print(
            f"{len(generation.prompt_tokens):,} prompt tokens in {generation.prompt_seconds:.2f} s; "
            f"{len(generation.tokens):,} new tokens at {generation.tokens_per_second:.1f} tokens/s{guessed}"
            f"{'' if generation.ended else '; stopped by --max-tokens'}",
            file=sys.stderr,
        )


def _harmless(text: str) -> str:
    """A model's text must not drive the terminal."""
    return "".join(printable(letter) if letter < "\xa0" and letter not in "\n\t" else letter for letter in text)
