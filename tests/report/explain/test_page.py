"""Drives the page in headless Chromium: a script added to it acts as a user would, and reports what it sees."""

import html
import json
import re
import shutil
import subprocess

import pytest

from graphweld.report.explain.page import as_html
from graphweld.report.explain.records import Explanation, GraphNode, NearMiss, PropertyReport, StepReport

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><!-- <img src=x onerror="window.ran = true"> $data & "é"'
NODES = 2000

USER = """
const all = selector => [...document.querySelectorAll(selector)];
const boxOf = name => all(".node").find(box => box.querySelector("title").textContent === name);
const frame = name => boxOf(name).getBoundingClientRect();
const canvas = document.getElementById("graph"), field = document.getElementById("search");
const onScreen = box => {
  const inner = box.getBoundingClientRect(), outer = canvas.getBoundingClientRect();
  return inner.top >= outer.top && inner.bottom <= outer.bottom
    && inner.left >= outer.left && inner.right <= outer.right;
};
const type = text => { field.value = text; field.dispatchEvent(new Event("input")); };
const rows = () => all("table:not([hidden]) tbody tr:not([hidden])").map(row => row.querySelector("small").textContent);
const colour = name => getComputedStyle(boxOf(name).querySelector("rect")).stroke;
const seen = { errors, boxes: all(".node").length, rows: rows().length, slowest: rows()[0] };
seen.places = new Set(all(".node").map(box => box.getAttribute("transform"))).size;
seen.colours = ["node_10", "node_11", "node_12"].map(colour);

type("NODE_1234");
seen.found = [all(".match").length, onScreen(boxOf("node_1234")), rows()];
let before = frame("node_1234");
canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: -200, clientX: 100, clientY: 200 }));
seen.zoom = frame("node_1234").width / before.width;
before = frame("node_1234");
for (const [name, clientX] of [["pointerdown", 50], ["pointermove", 90], ["pointerup", 90]]) {
  canvas.dispatchEvent(new PointerEvent(name, { clientX, bubbles: true }));
}
seen.dragged = Math.round(frame("node_1234").left - before.left);
document.getElementById("fit").click();
seen.fits = all(".node").every(onScreen);

type("onerror");
seen.details = all("#details dd").map(item => item.textContent);
seen.injected = all("img").length > 0 || "ran" in window;
document.body.replaceChildren(Object.assign(document.createElement("pre"), { textContent: JSON.stringify(seen) }));
"""


def explanation():
    """Steps of two nodes each, with residual edges and one value that is read throughout."""
    names = [MARKUP, *(f"node_{number}" for number in range(1, NODES))]
    graph = [
        GraphNode(name, "Add", "1x8", sorted({max(at - 1, 0), max(at - 7, 0), 0}) if at else [], at // 2, at // 2)
        for at, name in enumerate(names)
    ]
    steps = [
        StepReport(
            names[at], names[at : at + 2], ["Add"] * 2, f"p{at % 3}", "kernel", "generated", time_ms=at, share=at / 1e6
        )
        for at in range(0, NODES, 2)
    ]
    misses = [NearMiss("p0", [MARKUP], MARKUP)]
    return Explanation(
        1,
        MARKUP,
        {MARKUP: [1, 8]},
        2,
        time_ms=1e6,
        properties=[PropertyReport(MARKUP)],
        steps=steps,
        near_misses=misses,
        graph=graph,
    )


def test_the_page_refers_to_nothing_else():
    page = as_html(explanation())
    assert not re.search(r"https?:|@import|url\(|<img|<script[^>]*src", page)
    assert page.count("</script>") == 2


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_in_a_browser(tmp_path):
    listener = "<script>const errors = []; addEventListener('error', event => errors.push(event.message))</script>"
    page = as_html(explanation()).replace("<body>", f"<body>{listener}")
    (tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{{{USER}}}</script></body>"), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=1300,800"]
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    result = re.search("<pre>(.*)</pre>", done.stdout)
    assert result, done.stderr
    seen = json.loads(html.unescape(result[1]))

    assert seen["errors"] == []
    assert (seen["boxes"], seen["places"], seen["rows"], seen["slowest"]) == (NODES, NODES, NODES // 2, "node_1998")
    assert seen["colours"][0] == seen["colours"][1] != seen["colours"][2]
    assert seen["found"] == [1, True, ["node_1234"]]
    assert seen["zoom"] > 1.2
    assert seen["dragged"] == 40
    assert seen["fits"]
    assert seen["details"][0] == f"{MARKUP} (Add) 1x8"
    assert seen["details"][-1] == f"{MARKUP} (p0)"
    assert not seen["injected"]
