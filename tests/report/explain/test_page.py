"""Drives the page in headless Chromium: a script added to it acts as a user would, and reports what it sees."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import graphweld as gw
from graphweld.report.explain.gather import explain
from graphweld.report.explain.page import as_html
from graphweld.report.explain.records import Advice
from tests.small_models import normal, parse

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><!-- <img src=x onerror="window.ran = true"> $data & "é"'
LAYERS = 6  # enough to make the mask's edges long
WIDTHS = (1300, 860, 390)

LAYER = """
    twin{n} = Identity(x{n})
    q{n} = MatMul(x{n}, wq)
    k{n} = MatMul(twin{n}, wk)
    turned{n} = Transpose(k{n})
    scores{n} = MatMul(q{n}, turned{n})
    bias{n} = Neg(b)
    unread{n} = Sin(scores{n})
    masked{n} = Mul(scores{n}, mask)
    hidden{n} = MatMul(masked{n}, wq)
    biased{n} = Add(hidden{n}, bias{n})
    active{n} = Tanh(biased{n})
    out{n} = MatMul(active{n}, wk)
    x{m} = Add(out{n}, x{n})
"""


@pytest.fixture(scope="module")
def model():
    """Its nodes are merged, folded, removed, fused and nearly fused."""
    layers = "".join(LAYER.format(n=n, m=n + 1) for n in range(LAYERS))
    outputs = ", ".join(f"float[8, 8] {name}" for name in ("y", *(f"biased{n}" for n in range(LAYERS))))
    graph = f"g (float[8, 8] x0, float[8, 8] mask) => ({outputs}) {{ {layers} y = Hardmax(x{LAYERS}) }}"
    model = parse(graph, wq=normal(8, 8), wk=normal(8, 8).T.copy(), b=normal(8))
    for node in model.graph.node:
        node.name = f"/encoder/layer/{node.name}"
    model.graph.node[-1].name = MARKUP
    return model


@pytest.fixture(scope="module")
def report(model):
    loaded, settings = gw.load(model), {"backend": "cpu", "disable": (), "options": None}
    with gw.compile(loaded, threads=1) as session:
        report = explain(MARKUP, loaded, session, settings, {"x0": normal(8, 8), "mask": normal(8, 8)}, 2)
    report.advice = [Advice(MARKUP, MARKUP, "faster", MARKUP, 1.0, 2.0, [1.9, 2.1], 0.0, 0.0)]
    return report


@pytest.fixture(scope="module")
def seen(model, report, tmp_path_factory):
    """What the user saw, by the width of the page. Each width is a frame, since a window cannot be a phone's."""
    if BROWSER is None:
        pytest.skip("needs Chromium")
    folder = tmp_path_factory.mktemp("page")
    names = json.dumps([node.name for node in model.graph.node]).replace("<", "\\u003c")
    listener = "<script>const errors = []; addEventListener('error', event => errors.push(event.message))</script>"
    user = f"<script>{{const NAMES = {names};\n{Path(__file__).with_name('user.js').read_text('utf-8')}}}</script>"
    page = html.escape(as_html(report).replace("<body>", f"<body>{listener}").replace("</body>", f"{user}</body>"))
    frames = "".join(f'<iframe width="{width}" height="800" srcdoc="{page}"></iframe>' for width in WIDTHS)
    (folder / "page.html").write_text(f'<meta charset="utf-8"><pre id="seen"></pre>{frames}', "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = [BROWSER, *flags, f"--user-data-dir={folder}/profile", "--dump-dom", (folder / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    result = re.search('<pre id="seen">(.*?)</pre>', done.stdout, re.DOTALL)
    assert result, done.stderr
    return {view["width"]: view for view in map(json.loads, html.unescape(result[1]).splitlines())}


def test_the_page_refers_to_nothing_else(report):
    page = as_html(report)
    assert not re.search(r"https?:|@import|url\(|<img|<script[^>]*src", page)
    assert page.count("</script>") == 2


def test_it_opens_on_the_summary_and_the_slowest_step(seen, report):
    wide = seen[1300]
    assert wide["summary"][:2] == ["Time", "Limit"]
    assert wide["slowest"] == max(report.steps, key=lambda step: step.share).name
    assert wide["leading"] == ["Kernel", "Time", "Why"]
    assert wide["places"] == len(report.graph)


def test_every_node_of_the_source_can_be_found(seen, model, report):
    assert seen[1300]["stories"] == [node.story for node in report.nodes]
    assert [node.name for node in report.nodes] == [node.name for node in model.graph.node]
    assert {node.fate for node in report.nodes} == {"runs", "folded", "removed"}
    assert seen[1300]["merged_is_shown"]


def test_search_covers_reasons_and_a_miss_clears_the_details(seen, report):
    misses = sum("is also a graph output" in miss.reason for miss in report.near_misses)
    assert misses >= LAYERS
    assert seen[1300]["reasons"] == misses
    assert seen[1300]["miss"] == ["no match", 0, f"Steps (0/{len(report.steps)})"]


def test_the_legend_filters_by_fusion_and_the_counts_follow(seen, report):
    dense = sorted(step.name for step in report.steps if step.property == "dense")
    assert 0 < len(dense) < sum(step.kernel.startswith("dense") for step in report.steps)
    assert seen[1300]["legend"] == [dense, f"Steps ({len(dense)}/{len(report.steps)})", ""]
    assert seen[1300]["unfiltered"] == f"Steps ({len(report.steps)})"


def test_the_pointer_and_the_keyboard_move_the_graph(seen):
    wide = seen[1300]
    assert (wide["dragged"], wide["panned"], wide["fits"]) == (40, [80, -80], True)
    assert min(wide["zoomed"]) > 1.2
    assert (wide["far_edges"] > 0, wide["dashed"]) == (True, 0)


def test_the_keyboard_sorts_and_walks_the_rows(seen):
    assert seen[1300]["sorted"] == {"focused": True, "order": "ascending", "ascends": True}
    assert seen[1300]["walked"] == 1


@pytest.mark.parametrize("width", WIDTHS)
def test_at_each_width(seen, width):
    view = seen[width]
    assert view["errors"] == []
    assert view["rows_moved"] == 0
    assert (view["clipped_names"], view["overflows"]) == (0, False)
    assert view["name_width"] > 150


def test_names_stay_text(seen):
    assert f"{MARKUP} (Hardmax)" in seen[1300]["markup"]
    assert seen[1300]["command"] == MARKUP
    assert not seen[1300]["injected"]
