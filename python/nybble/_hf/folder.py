"""A model's folder as Transformers has to see it."""

import codecs
import json
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import transformers

from nybble._core import Error

_TRUSTED = "_nybble_trusts_code"


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """It is removed even by a signal that would end the process at once, as Ctrl-C does in the command."""
    folder = tempfile.TemporaryDirectory(prefix="nybble-")

    def remove_and_end(number: int, _: object) -> None:
        folder.cleanup()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with folder as name, ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) == signal.SIG_DFL
            ):
                handlers.callback(signal.signal, number, signal.signal(number, remove_and_end))
        yield name


@contextmanager
def staged(folder: str) -> Iterator[Path]:
    """Links to its entries, without its weights and adapter.

    Transformers refuses or skips JSON with a BOM, so that is copied without.
    """
    with _temporary_folder() as parent:
        # Transformers caches a folder's code under the folder's name, and pickles name that place.
        (name := Path(parent, Path(os.path.abspath(folder)).name)).mkdir(exist_ok=True)
        for entry in Path(folder).absolute().iterdir():
            if ".safetensors" in entry.name or entry.name == "adapter_config.json":
                continue
            if entry.suffix in (".json", ".jinja") and _has_bom(entry):
                Path(name, entry.name).write_bytes(entry.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(name, entry.name).symlink_to(entry)
        yield name


def link_shards(view: Path, files: dict[str, str]) -> None:
    """Gives a staged folder the very shards that nybble has opened, in their order. `files` is by tensor."""
    links = {file: f"shard-{number:06}.safetensors" for number, file in enumerate(sorted({*files.values()}))}
    for file, link in links.items():
        (view / link).symlink_to(file)
    index = {"metadata": {}, "weight_map": {name: links[file] for name, file in files.items()}}
    (view / "model.safetensors.index.json").write_text(json.dumps(index))


def follow_links(model: Any) -> None:
    """Weights that a device map leaves on disk are read on each call, when the staged folder has gone."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    loaders = {id(one.dataset): one.dataset for one in maps if hasattr(one, "dataset")}  # type: ignore[union-attr]
    for loader in loaders.values():
        for entry in getattr(loader, "index", {}).values():
            if "safetensors_file" in entry:
                entry["safetensors_file"] = os.path.realpath(entry["safetensors_file"])


def _has_bom(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def trust_code_of(model: Any) -> None:
    """Its tokenizer and its processor may then be the folder's own code too."""
    vars(model)[_TRUSTED] = True


def _beside(model: Any, kind: Any, what: str, is_usable: Callable[[Any], bool]) -> Any:
    """From where the model was loaded."""
    place, found, reason = model.name_or_path, None, ""
    # Left open, Transformers would ask on the terminal, and take the answer from whatever is piped in.
    trusted = _TRUSTED in vars(model) or type(model).__module__.startswith("transformers_modules.")
    try:
        if os.path.isdir(place):
            with staged(place) as folder:
                found = kind.from_pretrained(folder, trust_remote_code=trusted)
        elif place:
            found = kind.from_pretrained(place, trust_remote_code=trusted)
    except (OSError, ValueError, ImportError) as error:
        reason = ": " + " ".join(str(error).split())
    if found is None or not is_usable(found):
        raise Error(f"{place or 'the model'}: expected {what}, found none{reason}")
    return found


def tokenizer_of(model: Any) -> Any:
    def has_words(tokenizer: Any) -> bool:
        return len(tokenizer) > len(tokenizer.all_special_ids)

    return _beside(model, transformers.AutoTokenizer, "a tokenizer for the text", has_words)


def processor_of(model: Any) -> Any:
    def takes_images(processor: Any) -> bool:
        return hasattr(processor, "image_processor")

    return _beside(model, transformers.AutoProcessor, "a processor for the images", takes_images)
