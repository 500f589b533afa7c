import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld import cli
from tests.peer import peer_session
from tests.runtime.models import assert_agrees, assert_close, encoder, encoder_feeds


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "text.onnx")


def test_compile_then_run_and_verify():
    feeds = encoder_feeds(2, 5)
    np.savez("in.npz", **feeds)
    assert cli.main(["compile", "text.onnx"]) == 0
    assert cli.main(["run", "text.gweld", "--input", "in.npz", "--output", "out.npz"]) == 0
    assert_close([np.load("out.npz")["hidden"]], peer_session(encoder()).run(None, feeds))
    assert cli.main(["verify", "text.gweld"]) == 0


def test_shape_fixes_an_input():
    assert cli.main(["compile", "text.onnx", "-o", "fixed.gweld", "--shape", "ids=1x4"]) == 0
    session = gw.compile("fixed.gweld")
    assert session.inputs[0].shape == (1, 4)
    assert_agrees(session, encoder(), encoder_feeds(1, 4))


def test_mistakes(capsys, tmp_path):
    np.savez("in.npz", ids=[1])
    assert cli.main(["compile", "text.onnx", "--input", "in.npz"]) == 1
    assert cli.main(["compile", "text.onnx", "-o", "absent/m.gweld"]) == 1
    assert "cannot write absent/m.gweld" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compile", "text.onnx", "-o", "text.onnx"])
    assert not list(tmp_path.glob("*.gweld"))
