"""From a path or a Hugging Face model name to a local path."""

import os
import re
from typing import Any

from nybble._core import Error


def resolve(source: str | os.PathLike[str], **download_options: Any) -> str:
    """A local path wins. Of a hub model, only safetensors and their companion files are fetched."""
    path = os.path.expanduser(source)
    if (
        os.path.exists(path)
        or not isinstance(source, str)
        or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    ):
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise Error(
            f"{source}: no such path, and hub names need `pip install nybble[transformers]`"
        ) from None
    wanted = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*"]
    unwanted = [
        "consolidated*",
        "original/*",
        "onnx/*",
        "openvino/*",
        "metal/*",
    ]  # Second copies of the weights.
    try:
        return str(
            snapshot_download(source, allow_patterns=wanted, ignore_patterns=unwanted, **download_options)
        )
    except Exception as error:  # The hub's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"{source}: no such path, and it could not be fetched from the hub: {reason}") from error
