"""Files on the Hugging Face Hub, written `hf:OWNER/REPO/FILE` or `hf:OWNER/REPO@REVISION/FILE`."""

import os
import posixpath
import re

from graphweld.errors import GraphweldError

_ADDRESS = re.compile(r"hf:(//)?(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>[^/]+))?/(?P<file>.+)")


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


def fetch(address: str) -> str:
    """The path of a cached copy, downloaded first if need be."""
    match = _ADDRESS.fullmatch(address)
    # The oldest repositories have no owner, so only the ending tells hf:gpt2/model.onnx from hf:OWNER/REPO.
    if match is None or ("/" not in match["repo"] and not match["file"].endswith((".onnx", ".json", ".params"))):
        raise GraphweldError(
            f"{address}: expected hf:OWNER/REPO/FILE, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(match["repo"], match["file"], revision=match["revision"])
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        detail = " ".join(str(error).split()) or type(error).__name__
        raise GraphweldError(f"{address}: cannot fetch it: {detail}") from error


def fetch_beside(address: str, location: str) -> str:
    return fetch(f"{posixpath.dirname(address)}/{posixpath.normpath(location)}")


def fetch_checkpoint(address: str, params: str | os.PathLike[str] | None, epoch: int | None) -> tuple[str, str]:
    """Paths to an MXNet symbol file and its weights, which are those of epoch 0 unless the caller says."""
    if params is None:
        params = f"{re.sub(r'(-symbol)?[.]json$', '', address)}-{epoch or 0:04}.params"
    params = os.fspath(params)
    return fetch(address), fetch(params) if is_address(params) else params
