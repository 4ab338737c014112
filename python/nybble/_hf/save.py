"""`save_pretrained` for a model with packed layers.

Transformers saves the config and the plain tensors into a scratch folder. The library's writer then makes one
checkpoint of those and the packed layers, in any dialect. The model itself is only read.
"""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._base.modules import pickled
from nybble._core import Error
from nybble._files.saved_experts import saved_form
from nybble._hf.names import names_in_file, names_of_one_expert
from nybble._hf.quantizer import origin_of
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear
from nybble._layers.state import PlainState


@pickled
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that the first release pickled has this as an attribute."""
    return type(model).save_pretrained(model, *args, **kwargs)


def save_packed(
    stock: Callable[..., None], model: Any, *args: Any, dialect: str | None = None, **kwargs: Any
) -> None:
    """`stock` is Transformers' own method, and the other arguments are its."""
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

    layers, plain = _split(model, options.pop("state_dict", None), options.get("save_original_format", True))
    own_dialect, settings = origin_of(model)
    with closing(_core.ScratchFolder(target)) as scratch:
        stock(_unmarked(model), scratch.path, state_dict=plain, **options)
        shard_bytes = _bytes_in(options.get("max_shard_size") or "5GB")
        notes = _core.save(
            scratch.path,
            layers,
            settings,
            target,
            shard_bytes,
            dialect or own_dialect,
            or_own_dialect=dialect is None,
        )
    for note in notes:
        warnings.warn(_core.printable(f"{target}: {note}"), stacklevel=3)


def _unmarked(model: Any) -> Any:
    """It shares the model's modules.

    Transformers writes to the config as it saves, and lets a quantiser replace the state.
    """
    twin = copy.copy(model)
    twin.config, twin.hf_quantizer = copy.deepcopy(model.config), None
    vars(twin.config).pop("quantization_config", None)
    return twin


def _split(
    model: Any, given: Mapping[str, Tensor] | None, original_format: bool
) -> tuple[list[_core.Layer], dict[str, Tensor]]:
    """The packed layers under their names in the file, and the plain tensors under the model's."""
    modules = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Linear | Experts)
    }
    states: dict[str, dict[str, Tensor]] = {name: {} for name in modules}
    plain = {}
    for key, value in (model.state_dict(destination=PlainState()) if given is None else given).items():
        owner = next(
            (name for name in (key.rsplit(".", 1)[0], key.rsplit(".", 2)[0]) if name in modules), None
        )
        if owner is not None:
            states[owner][key.removeprefix(f"{owner}.")] = value
        if owner is None or key == f"{owner}.bias":
            plain[key] = value

    name_in_file, roles, layers = names_in_file(model, original_format), names_of_one_expert(model), []
    for name, module in modules.items():
        if given is not None:
            with naming(f"state_dict: {name}"):
                module = _with_state(module, states[name])
        if isinstance(module, Linear):
            layers.append(module.as_stored(name_in_file(name)))
        else:
            stacks, biases = saved_form(module, name, roles, name_in_file)
            layers += stacks
            plain |= biases
    return layers, plain


def _with_state(module: Linear | Experts, state: dict[str, Tensor]) -> Linear | Experts:
    """A module like it on the CPU, which has that state."""
    twin = module.without_values()
    result = twin.load_state_dict(
        {key: value.cpu() for key, value in state.items()}, strict=False, assign=True
    )
    if result.missing_keys or result.unexpected_keys:
        found = f"no {result.missing_keys[0]}" if result.missing_keys else result.unexpected_keys[0]
        raise Error(f"expected the state of a packed layer, found {found}")
    return twin


def _bytes_in(size: int | str) -> int:
    """Transformers has checked the spelling by now: a number, then KB, MB, GB or TB."""
    if isinstance(size, int):
        return size
    text = size.strip().upper()
    return int(float(text[:-2]) * 1000 ** " KMGT".index(text[-2]))
