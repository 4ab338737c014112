"""From a path or a Hugging Face model name to a local path."""

import glob
import os
import re
from typing import Any

from nybble import _core
from nybble._core import Error

OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)", re.ASCII)
_SECOND_COPIES = ["consolidated*", "original/*", "onnx/*", "openvino/*", "metal/*"]


def resolve(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Any,
) -> str:
    """A local path wins. Of a hub model, only safetensors and their companion files are fetched."""
    path = os.path.expanduser(source)
    if not os.path.exists(path) and isinstance(source, str) and _NAME.fullmatch(source):
        path = _download(source, subfolder, revision=revision or None, **options)
    elif revision not in (None, "", "main"):
        raise Error(f"{path}: expected a hub name to go with the revision {revision!r}, found a path")
    return os.path.join(path, subfolder) if subfolder else path


def _download(name: str, subfolder: str | None, **options: Any) -> str:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise Error(f"{name}: no such path, and hub names need `pip install nybble[transformers]`") from None
    prefix = glob.escape(subfolder.rstrip("/")) + "/" if subfolder else ""
    wanted = [
        prefix + pattern
        for pattern in ("*.safetensors", "*.json", "*.py", "README.md", *_core.companion_patterns())
    ]
    wanted += [prefix + "tokenizer*/" + pattern for pattern in _core.companion_patterns()]  # A pipeline's.
    try:
        return str(
            snapshot_download(
                name,
                allow_patterns=wanted,
                ignore_patterns=[prefix + pattern for pattern in _SECOND_COPIES],
                **options,
            )
        )
    except Exception as error:  # The hub's errors share no base class.
        # Offline, a cache that Transformers filled lacks files such as the licence. A missing shard is
        # refused later.
        if cached := getattr(error, "snapshot_path", None):
            return str(cached)
        raise Error(
            f"{name}: no such path, and it could not be fetched from the hub: {_reason(error)}"
        ) from error


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return "the repository is gated: accept its terms on the hub, and run `hf auth login`"
    return _core.printable(" ".join(str(error).split()))
