"""Files on the Hugging Face Hub, written `hf:OWNER/REPO/FILE` or `hf:OWNER/REPO@REVISION/FILE`."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from graphweld.errors import GraphweldError

# A revision such as refs/pr/1 has slashes of its own. Any other writes them as %2F.
_ADDRESS = re.compile(r"hf:(//)?(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?/(?P<file>.+)")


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


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


def fetch(address: str) -> Download:
    return _download(_parse(address))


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
        detail = " ".join(str(error).split()) or type(error).__name__
        raise GraphweldError(f"{address}: cannot fetch it: {detail}") from error
    # The cache keeps it as snapshots/COMMIT/FILE, which tells the commit without the network.
    commits = re.findall(r"/snapshots/([0-9a-f]{40})/", Path(path).as_posix())
    return Download(path, dataclasses.replace(address, revision=commits[0]) if commits else address)
