"""A language model's files, as ONNX Runtime GenAI, optimum and onnx-community lay them out."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphweld.errors import GraphweldError
from graphweld.formats import hub

_COMPANIONS = (
    "genai_config.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_USUAL = [f"{place}{name}.onnx" for name in ("model", "decoder_model_merged", "model_q4") for place in ("", "onnx/")]
_ENDINGS = (".onnx", ".gweld")
_LIMITS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class Folder:
    """`model` is a path or an `hf:` address. Its companions are looked for in `places`, nearest first."""

    name: str
    model: str
    places: tuple[Path, ...]

    def read(self, name: str) -> str | None:
        path = next((place / name for place in self.places if (place / name).is_file()), None)
        try:
            return None if path is None else path.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise GraphweldError(f"cannot read {path}: {error}") from error

    def settings(self, name: str, *keys: str) -> dict[str, Any]:
        """A JSON file's object, or the one under `keys` in it. What is missing is empty."""
        text = self.read(name)
        try:
            found = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise GraphweldError(f"{self.name}: {name} is not JSON: {error}") from error
        for key in keys:
            found = found.get(key) or {} if isinstance(found, dict) else found
        if not isinstance(found, dict):
            raise GraphweldError(f"{self.name}: {name} holds {type(found).__name__} where an object belongs")
        return found

    def context_limit(self) -> int | None:
        limits = (config.get(key) for config in self._configs() for key in _LIMITS)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def end_tokens(self) -> set[int]:
        given = [config.get("eos_token_id") for config in (*self._configs(), self.settings("generation_config.json"))]
        tokens = (token for item in given for token in (item if isinstance(item, list) else [item]))
        return {token for token in tokens if isinstance(token, int)}

    def _configs(self) -> list[dict[str, Any]]:
        nested = self.settings("config.json", "text_config")
        return [self.settings("genai_config.json", "model"), nested, self.settings("config.json")]


def open_folder(source: str | os.PathLike[str], file: str | None) -> Folder:
    """`source` is a folder, a repository or a folder in one, or the model's own file in any of them."""
    if not isinstance(source, str | os.PathLike) or not isinstance(file, str | None):
        raise GraphweldError(f"expected the path of a folder and the name of a file, not {source!r} and {file!r}")
    name = os.fsdecode(source)
    is_file = name.lower().endswith(_ENDINGS) and not os.path.isdir(name)
    if is_file and file is not None:
        raise GraphweldError(f"{name} is a file already, so {file!r} cannot choose one")
    if hub.is_address(name):
        snapshot = hub.fetch_some(name, _COMPANIONS)
        start, top, locate = snapshot.path, snapshot.root, snapshot.address_if_present
    elif os.path.exists(name):
        start = Path(os.path.abspath(name))
        home = start.parent if is_file else start
        top, locate = home.parent if home.name == "onnx" else home, _path_if_present
    else:
        raise GraphweldError(f"{name}: no such folder. For a repository on the Hub, write hf:OWNER/REPO")

    def around(folder: Path) -> tuple[Path, ...]:
        return tuple(place for place in (folder, *folder.parents) if place.is_relative_to(top))

    if is_file or file is not None:
        wanted = [start] if file is None else [start / file, start / "onnx" / file]
    else:
        named = Folder(name, "", (start,)).settings("genai_config.json", "model", "decoder").get("filename")
        wanted = [start / usual for usual in ([named] if isinstance(named, str) else []) + _USUAL]
    present = [] if hub.is_address(name) else sorted([*start.glob("*.onnx"), *start.glob("onnx/*.onnx")])
    for path in wanted + (present if file is None and len(present) == 1 else []):
        if (model := locate(path)) is not None:
            return Folder(name, model, around(path.parent) or around(start))
    if is_file:
        raise GraphweldError(f"{name}: no such file")
    choices = ", ".join(path.relative_to(start).as_posix() for path in present)
    advice = f"Choose a file: {choices}" if choices else "Choose its ONNX file, or export the model to ONNX first"
    raise GraphweldError(f"{name} has no {file or 'model.onnx or onnx/model.onnx'}. {advice}")


def _path_if_present(path: Path) -> str | None:
    return str(path) if path.is_file() else None
