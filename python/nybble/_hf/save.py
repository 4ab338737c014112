"""`save_pretrained` for a model with packed layers.

Transformers or diffusers saves the config and the plain tensors into a scratch folder. The library's writer
then makes one checkpoint of those and the packed layers, in any dialect. The model itself is only read.
"""

import copy
import inspect
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import Tensor

from nybble import _core
from nybble._base.modules import is_diffusers_model, pickled
from nybble._core import Error
from nybble._files.saved import split_state
from nybble._files.unused import Unused
from nybble._hf.names import layers_in_file
from nybble._hf.quantizer import origin_of


@pickled
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that the first release pickled has this as an attribute."""
    return type(model).save_pretrained(model, *args, **kwargs)


def save_packed(
    stock: Callable[..., None], model: Any, *args: Any, dialect: str | None = None, **kwargs: Any
) -> None:
    """`stock` is the library's own method, and the other arguments are its."""
    _, *given = inspect.signature(stock).bind(model, *args, **kwargs).arguments.items()
    options = dict(given)
    options |= options.pop("kwargs", {})
    for option in ("push_to_hub", "variant", "distributed_checkpoint"):
        if options.get(option):
            raise Error(f"expected no {option} when saving packed layers; `model.push_to_hub` uploads them")
    if not options.get("is_main_process", True):
        return
    if os.path.isfile(target := os.fspath(options.pop("save_directory"))):
        raise Error(f"{target}: expected a folder to save to, found a file")

    layers, plain = split_state(model, options.pop("state_dict", None))
    if not is_diffusers_model(model):
        layers = layers_in_file(model, layers, options.get("save_original_format", True))
    origin, unused = origin_of(model), Unused.of(model)
    with closing(_core.ScratchFolder(target)) as scratch:
        _save_plain(stock, model, scratch.path, plain, options)
        notes = _core.save(
            scratch.path,
            layers + unused.layers(),
            unused.tensors,
            origin.settings,
            target,
            _bytes_in(options.get("max_shard_size") or "5GB"),
            dialect or origin.dialect,
            or_others=dialect is None,
            old_conflicts=origin.conflicts if dialect in (None, origin.dialect) else (),
            **_base_model(model),
        )
    for note in notes:
        warnings.warn(_core.printable(f"{target}: {note}"), stacklevel=3)


def _base_model(model: Any) -> dict[str, str]:
    """Transformers notes a commit only for a model that came from the hub."""
    place = str(getattr(model.config, "_name_or_path", ""))
    if os.path.isdir(place):
        return {"source": place}
    return {"hub_name": place} if getattr(model.config, "_commit_hash", None) else {}


def _save_plain(
    stock: Callable[..., None], model: Any, folder: str, plain: dict[str, Tensor], options: dict[str, Any]
) -> None:
    """Through a twin that shares the model's modules.

    Transformers writes to the config as it saves, and lets a quantiser replace the state.
    """
    twin = copy.copy(model)
    if is_diffusers_model(model):
        twin.state_dict = lambda: plain
        return stock(twin, folder, **options | {"safe_serialization": True})
    twin.config, twin.hf_quantizer = copy.deepcopy(model.config), None
    vars(twin.config).pop("quantization_config", None)
    return stock(twin, folder, state_dict=plain, **options)


def _bytes_in(size: int | str) -> int:
    """Transformers has checked the spelling by now: a number, then KB, MB, GB or TB."""
    if isinstance(size, int):
        return size
    text = size.strip().upper()
    return int(float(text[:-2]) * 1000 ** " KMGT".index(text[-2]))
