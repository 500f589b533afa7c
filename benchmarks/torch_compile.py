"""`torch.compile(backend="graphweld")` against eager PyTorch, and against Inductor with freezing.

    python benchmarks/torch_compile.py distilbert

Each entrant has a process of its own, and they take turns in short rounds.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings
from multiprocessing.connection import Connection

import numpy as np

from graphweld import GraphweldWarning
from graphweld.report.table import format_table

MODELS = {
    "distilbert": ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
}
ENTRANTS = {
    "eager": None,
    "inductor": {"options": {"freezing": True}},
    "inductor-autotune": {"options": {"freezing": True, "max_autotune": True}},
    "graphweld": {"backend": "graphweld"},
    "graphweld-frozen": {"backend": "graphweld", "options": {"freeze": True}},
}
CALLS_PER_ROUND = 3
SECONDS_TO_SETTLE = 0.05  # for the last entrant's threads to stop spinning


def serve(entrant: str, arguments: argparse.Namespace, pipe: Connection) -> None:
    import torch
    import transformers

    warnings.simplefilter("error", GraphweldWarning)  # never time what stayed in PyTorch
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    kind, name = MODELS[arguments.model]
    model = getattr(transformers, kind).from_pretrained(name).eval()
    if arguments.model == "resnet50":
        feeds = {"pixel_values": torch.randn(arguments.batch, 3, 224, 224)}
    else:
        ids = torch.randint(1000, 20000, (arguments.batch, arguments.length))
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    run = model if ENTRANTS[entrant] is None else torch.compile(model, **ENTRANTS[entrant])
    with torch.no_grad():
        for _ in range(3):
            logits = run(**feeds).logits
        pipe.send(logits.numpy())
        while pipe.recv():
            marks = [time.perf_counter()]
            for _ in range(CALLS_PER_ROUND):
                run(**feeds)
                marks.append(time.perf_counter())
            pipe.send(statistics.median(np.diff(marks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--without", action="append", default=[], choices=list(ENTRANTS)[1:])
    for option, default in {"--batch": 1, "--length": 128, "--threads": 2, "--rounds": 9}.items():
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    context, pipes = multiprocessing.get_context("spawn"), {}
    for entrant in (name for name in ENTRANTS if name not in arguments.without):
        pipes[entrant], theirs = context.Pipe()
        context.Process(target=serve, args=(entrant, arguments, theirs)).start()
        theirs.close()
    try:
        logits = {entrant: pipe.recv() for entrant, pipe in pipes.items()}
        seconds = {entrant: np.zeros(arguments.rounds) for entrant in pipes}
        for number in range(arguments.rounds):
            for entrant, pipe in pipes.items():
                time.sleep(SECONDS_TO_SETTLE)
                pipe.send(True)
                seconds[entrant][number] = pipe.recv()
        for pipe in pipes.values():
            pipe.send(False)
    finally:
        for pipe in pipes.values():
            pipe.close()
    cells = [
        [
            entrant,
            f"{1000 * np.median(times):.1f}",
            f"{np.median(seconds['eager'] / times):.2f}x",
            f"{np.abs(logits[entrant] - logits['eager']).max():.1e}",
        ]
        for entrant, times in seconds.items()
    ]
    print(format_table(["entrant", "ms", "speed over eager", "largest difference"], cells, "<>>>"))


if __name__ == "__main__":
    main()
