"""Files on the Hugging Face Hub, written `hf:OWNER/REPO/FILE` or `hf:OWNER/REPO@REVISION/FILE`."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from graphweld.errors import GraphweldError

# A revision such as refs/pr/1 has slashes of its own. Any other writes them as %2F.
_REPOSITORY = r"hf:(//)?(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?"
_ADDRESS = re.compile(rf"{_REPOSITORY}/(?P<file>.+)")
_FOLDER = re.compile(rf"{_REPOSITORY}(/(?P<file>.*))?")


@dataclasses.dataclass(frozen=True)
class _Address:
    repository: str
    revision: str | None
    file: str

    def __str__(self) -> str:
        return f"hf:{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.file}"


@dataclasses.dataclass(frozen=True)
class Download:
    """A cached copy. Its `address` names the commit that it came from, as a branch may move between two downloads."""

    path: str
    address: _Address

    def beside(self, location: str) -> str:
        """The path of another file of the same commit."""
        file = posixpath.normpath(posixpath.join(posixpath.dirname(self.address.file), location))
        return _download(dataclasses.replace(self.address, file=file)).path


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The cache's folder for one commit, `root`, and the `path` in it that was asked for."""

    repository: str
    root: Path
    path: Path

    def address_if_present(self, path: Path) -> str | None:
        """Fetch the file of this commit that belongs at `path`, unless the repository has none."""
        from huggingface_hub.errors import EntryNotFoundError

        address = _Address(self.repository, self.root.name, Path(os.path.relpath(path, self.root)).as_posix())
        try:
            _download(address)
        except GraphweldError as error:
            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise
        return str(address)


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


def fetch(address: str) -> Download:
    return _download(_parse(address))


def fetch_some(address: str, names: Iterable[str]) -> Snapshot:
    """Fetch the files of these names, in any folder, from `hf:OWNER/REPO`. A path may follow the repository."""
    import huggingface_hub

    if (match := _FOLDER.fullmatch(address)) is None:
        raise GraphweldError(f"{address}: expected hf:OWNER/REPO")
    revision = match["revision"] and unquote(match["revision"])
    patterns = [pattern for name in names for pattern in (name, f"*/{name}")]
    try:
        root = Path(huggingface_hub.snapshot_download(match["repo"], revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise _cannot_fetch(address, error) from error
    return Snapshot(match["repo"], root, root / (match["file"] or ""))


def fetch_checkpoint(address: str, params: str | os.PathLike[str] | None, epoch: int | None) -> tuple[str, str]:
    """Paths to an MXNet symbol file and its weights, which are those of epoch 0 unless the caller says."""
    if params is None:
        params = f"{re.sub(r'(?i)(-symbol)?[.]json$', '', address)}-{epoch or 0:04}.params"
    asked = _parse(address)
    symbol = _download(asked)
    if not is_address(params := os.fspath(params)):
        return symbol.path, params
    weights = _parse(params)
    if (weights.repository, weights.revision) == (asked.repository, asked.revision):
        weights = dataclasses.replace(symbol.address, file=weights.file)
    return symbol.path, _download(weights).path


def _parse(text: str) -> _Address:
    match = _ADDRESS.fullmatch(text)
    # The oldest repositories have no owner, so only the ending tells hf:gpt2/model.onnx from hf:OWNER/REPO.
    if match is None or not ("/" in match["repo"] or match["file"].lower().endswith((".onnx", ".json", ".params"))):
        raise GraphweldError(f"{text}: expected hf:OWNER/REPO/FILE, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    return _Address(match["repo"], match["revision"] and unquote(match["revision"]), match["file"])


def _download(address: _Address) -> Download:
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(address.repository, address.file, revision=address.revision)
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        raise _cannot_fetch(str(address), error) from error
    # The cache keeps it as snapshots/COMMIT/FILE, which tells the commit without the network.
    commits = re.findall(r"/snapshots/([0-9a-f]{40})/", Path(path).as_posix())
    return Download(path, dataclasses.replace(address, revision=commits[0]) if commits else address)


def _cannot_fetch(address: str, error: Exception) -> GraphweldError:
    return GraphweldError(f"{address}: cannot fetch it: {' '.join(str(error).split()) or type(error).__name__}")
