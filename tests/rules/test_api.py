import re
from pathlib import Path

import graphweld as gw
from tests.graph.support import parse
from tests.partitioner.support import checked

PAGE = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()


def test_every_public_name_is_documented():
    assert [name for name in gw.rules.__all__ if not re.search(rf"`{name}\b", PAGE)] == []


def test_the_sample_squares_and_leaves_a_cube():
    sample = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], sample)
    model = parse("(float[3] x) => (float[3] y) { a = Pow(x, two)  y = Pow(a, three) }", two=2, three=3)
    assert [node.op_type for node in checked(model, sample["Square"]()).graph] == ["Mul", "Pow"]
