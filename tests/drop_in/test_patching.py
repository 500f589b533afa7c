"""The patch holds for a whole process, so each test starts one."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

import graphweld as gw
from tests.drop_in.test_fallback import INVERSE
from tests.runtime.models import floats, parse

PATCH = ("-m", "graphweld", "patch")
WORK = """
def work():
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession("model.onnx")
    for _ in range(3):
        (y,) = session.run(None, {"x": numpy.ones((2, 2), "f4")})
    return type(session).__module__.split(".")[0], y.shape
"""


@pytest.fixture
def python(tmp_path):
    gw.save(parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }", w=floats(2, 2)), tmp_path / "model.onnx")

    def run(script, *before, after=(), status=0, **environment):
        (tmp_path / "app.py").write_text(WORK + textwrap.dedent(script))
        command = [sys.executable, *before, "app.py", *after]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_workers_submodules_and_the_fallback(python, tmp_path):
    gw.save(INVERSE, tmp_path / "inverse.onnx")
    done = python(
        """
        if __name__ == "__main__":
            import multiprocessing, graphweld, numpy, onnx
            graphweld.patch_onnxruntime()
            for method in "spawn", "forkserver":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(work) == work() == ("graphweld", (2, 2))
            import onnxruntime.quantization

            feeds = {"x": numpy.eye(2, dtype="f4")}
            assert onnxruntime.InferenceSession("inverse.onnx").run(None, feeds)[0].shape == (2, 2)
            options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(feeds["x"])
            options.add_initializer("w", value)
            options.optimized_model_filepath = "optimized.onnx"
            assert onnxruntime.InferenceSession("model.onnx", options).run(None, feeds)[0].tolist() == [[2, 0], [0, 2]]
            assert [node.op_type for node in onnx.load("optimized.onnx").graph.node] == ["Add"]
        """
    )
    assert done.stderr.count("GraphweldWarning") == 1


def test_the_command_keeps_arguments_status_and_another_sitecustomize(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("mark = 'theirs'")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    script = "import sys, sitecustomize; print(work()[0], sitecustomize.mark, *sys.argv[1:]); sys.exit(3)"
    done = python(script, *PATCH, after=["--json", "m.onnx", "--compare"], status=3, PYTHONPATH=path)
    assert done.stdout == "graphweld theirs --json m.onnx --compare\n"


def test_without_onnx_runtime(python):
    script = """
        import sys, graphweld
        sys.modules["onnxruntime"] = None
        graphweld.patch_onnxruntime()
        print(work()[0])
    """
    assert python(script).stdout == "graphweld\n"


def test_a_comparison_gives_onnx_runtime_s_answers_and_reports_faults(python):
    done = python(
        """
        import graphweld, multiprocessing, numpy
        graphweld.patch_onnxruntime(compare=True)
        import onnxruntime
        work()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()

        feeds = {"x": numpy.zeros((2, 2), "f4")}
        session = onnxruntime.InferenceSession(open("model.onnx", "rb").read())
        (expected,) = session.run(None, feeds)
        graphweld.Session.run = lambda self, feeds: {"y": expected + 0.5}
        assert (session.run(None, feeds)[0] == expected).all()
        graphweld.Session.run = lambda self, feeds: 1 / 0
        assert (session.run(["y"], feeds)[0] == expected).all()
        """
    )
    assert len(re.findall(r"model.onnx: 3 runs, largest difference 0 .* [\d.]+x", done.stderr)) == 2
    assert re.search(r"g \(bytes.*2 runs, largest difference 0.5 .*\n.*failed on a run: division by zero", done.stderr)


def test_magika_from_the_command_line(python):
    pytest.importorskip("magika")
    script = "import magika, os; print(magika.Magika().identify_path(os.__file__).output.label)"
    done = python(script, *PATCH, "--compare")
    assert done.stdout == "python\n"
    assert float(re.search(r"1 run, largest difference (\S+)", done.stderr)[1]) < 1e-4
