"""Races graphweld against MXNet 1.9.1 with its MKLDNN backend.

python3.11 -m venv mx && mx/bin/pip install mxnet==1.9.1 numpy==1.23.5
python benchmarks/mxnet_race.py --python mx/bin/python resnet50_v1 mobilenetv2_1.0 path/to/folder

A model is a name from Gluon's model zoo, which gets random weights, or a folder that holds one PREFIX-symbol.json,
its params file and inputs.npz. MXNet runs under both of its engines, and the faster one counts. Each entrant has a
process of its own and is paused while the others run. The ratio is the median over short alternating rounds.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TOLERANCE = 1e-3  # of the largest output
TURN = 0.15  # seconds
ENGINES = ("NaiveEngine", "ThreadedEnginePerDevice")


def export_from_zoo(name, folder):
    import mxnet as mx

    mx.random.seed(0)
    side = 299 if name == "inceptionv3" else 224
    image = np.random.default_rng(0).random((1, 3, side, side), np.float32)
    network = mx.gluon.model_zoo.vision.get_model(name)
    network.initialize(mx.init.Xavier())
    network.hybridize()
    network(mx.nd.array(image))
    network.export(f"{folder}/model")
    np.savez(f"{folder}/inputs.npz", data=image)


def start_mxnet(symbol_file, feeds, threads):
    import mxnet as mx

    text = symbol_file.read_text()
    mx.set_np_shape("is_np_shape" in text)
    stored = mx.nd.load(str(max(symbol_file.parent.glob("*.params"))))
    shapes = {name: feed.shape for name, feed in feeds.items()}
    executor = mx.sym.load_json(text).simple_bind(mx.cpu(), grad_req="null", **shapes)
    slots = {**executor.arg_dict, **executor.aux_dict}
    for name, array in stored.items():
        if name[4:] in slots:
            array.copyto(slots[name[4:]])
    return lambda: [output.asnumpy() for output in executor.forward(is_train=False, **feeds)]


def start_graphweld(symbol_file, feeds, threads):
    import graphweld

    session = graphweld.compile(symbol_file, threads=threads)
    return lambda: list(session.run(feeds).values())


def serve(engine, folder, threads, outputs):
    """Answers each line on standard input with the median seconds of one turn."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    start = start_graphweld if engine == "graphweld" else start_mxnet
    run = start(next(Path(folder).glob("*-symbol.json")), dict(np.load(f"{folder}/inputs.npz")), int(threads))
    np.savez(outputs, *run())
    for _ in sys.stdin:
        run()  # the others have had the caches
        times, deadline = [], time.perf_counter() + TURN
        while time.perf_counter() < deadline:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
        print(statistics.median(times), file=answers, flush=True)


class Entrant:
    def __init__(self, engine, python, folder, threads, scratch, backend="MKLDNN"):
        self.engine, self.outputs, self.times = engine, f"{scratch}/{engine}.npz", []
        settings = {"OMP_NUM_THREADS": str(threads), "MXNET_ENGINE_TYPE": engine, "MXNET_SUBGRAPH_BACKEND": backend}
        self.log = Path(scratch, f"{engine}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, __file__, "--serve", engine, str(folder), str(threads), self.outputs],
                env={**os.environ, **({} if engine == "graphweld" else settings)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def take_turn(self):
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.engine} failed:\n{self.log.read_text()[-2000:]}")
        self.process.send_signal(signal.SIGSTOP)
        return float(answer)

    def close(self):
        self.process.kill()
        self.process.communicate()


def race(model, python, threads, seconds):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = model if Path(model).is_dir() else scratch
        if folder == scratch:
            subprocess.run([python, __file__, "--export", model, scratch], check=True)
        # MXNet's fusions change the answers of some graphs, so the reference is MXNet without them.
        with contextlib.closing(Entrant(ENGINES[0], python, folder, threads, scratch, "NONE")) as reference:
            reference.take_turn()
            expected = list(np.load(reference.outputs).values())
        entrants = [
            stack.enter_context(contextlib.closing(Entrant(engine, interpreter, folder, threads, scratch)))
            for engine, interpreter in [("graphweld", sys.executable), *((engine, python) for engine in ENGINES)]
        ]
        ours, *rivals = entrants
        for entrant in entrants:
            entrant.take_turn()
        deadline = time.perf_counter() + seconds
        while len(ours.times) < 3 or time.perf_counter() < deadline:
            for entrant in entrants:
                entrant.times.append(entrant.take_turn())
            entrants.append(entrants.pop(0))
        best = min(rivals, key=lambda rival: statistics.median(rival.times))
        pairs = zip(np.load(ours.outputs).values(), expected, strict=True)
        return {
            "graphweld_ms": statistics.median(ours.times) * 1e3,
            "mxnet_ms": statistics.median(best.times) * 1e3,
            "ratio": statistics.median(theirs / our for theirs, our in zip(best.times, ours.times, strict=True)),
            "difference": max(float(np.abs(our - theirs).max() / np.abs(theirs).max()) for our, theirs in pairs),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet50_v1", "mobilenetv2_1.0"], metavar="MODEL")
    parser.add_argument("--python", required=True, help="the interpreter of an environment that has MXNet")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="for each model (default: 10)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="store the results")
    arguments = parser.parse_args()
    results = {}
    print("| model | graphweld ms | MXNet ms | ratio | largest difference |\n| --- | --- | --- | --- | --- |")
    for model in arguments.models:
        name = Path(model).name
        result = results[name] = race(model, arguments.python, arguments.threads, arguments.seconds)
        print("| {} | {:.2f} | {:.2f} | {:.2f}x | {:.0e} |".format(name, *result.values()), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if wrong := [name for name, result in results.items() if not result["difference"] <= TOLERANCE]:
        sys.exit(f"the answers differ from MXNet's: {', '.join(wrong)}")


if __name__ == "__main__":
    match sys.argv[1:]:  # the script also runs as its own workers
        case ["--serve", *rest]:
            serve(*rest)
        case ["--export", *rest]:
            export_from_zoo(*rest)
        case _:
            main()
