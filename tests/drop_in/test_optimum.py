import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(importlib.util.find_spec("optimum") is None, reason="needs optimum-onnx")
@pytest.mark.parametrize("way", ["patch", "swap"])
def test_optimum_runs_unchanged(way, tmp_path):
    command = [sys.executable, Path(__file__).with_name("optimum_client.py"), way]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
