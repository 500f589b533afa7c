"""An explanation as one self-contained HTML page."""

import dataclasses
import json
import string
from importlib import resources

from graphweld.report.explain.records import Explanation


def as_html(explanation: Explanation) -> str:
    folder = resources.files(__package__)

    def read(name: str) -> str:
        return folder.joinpath(name).read_text(encoding="utf-8")

    # Without "<", no name can end the script element or open a comment. The scripts set names as text only.
    data = json.dumps(dataclasses.asdict(explanation), separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(read, ("layout.js", "graph.js", "table.js", "panel.js", "search.js")))
    return string.Template(read("page.html")).substitute(style=read("page.css"), script=script, data=data)
