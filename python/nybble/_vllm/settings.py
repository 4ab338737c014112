"""The plugin's options, and the engine's settings that it refuses."""

from typing import Any, NamedTuple

from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from nybble._core import Error

NAME = "nybble"
_EXACT_W8A8_TOKENS = 128  # Its kernel is made for prompts, and up to here 16 bits are faster.


class Options(NamedTuple):
    activations: str
    exact_tokens: int


def options_of(config: Any) -> Options:
    given = config.additional_config.get(NAME, {})
    if not isinstance(given, dict) or given.keys() - Options._fields:
        raise Error(f"expected only {list(Options._fields)} under additional_config.{NAME}, found {given}")
    activations = given.get("activations", "auto")
    exact_tokens = given.get("exact_tokens", _EXACT_W8A8_TOKENS if activations == "w8a8" else 0)
    if not isinstance(activations, str) or type(exact_tokens) is not int or exact_tokens < 0:
        raise Error(f"expected a name for activations and a count for exact_tokens, found {given}")
    if activations == "checkpoint" and "exact_tokens" in given:
        raise Error(f"expected no exact_tokens beside the checkpoint's own activations, found {given}")
    return Options(activations, exact_tokens)


def is_dummy(config: Any) -> bool:
    return bool(config.load_config.load_format == "dummy")


def check_engine(config: Any) -> None:
    """Packed weights are not parameters, and come from nybble's own reader."""
    offload, load = config.offload_config, config.load_config
    settings = {
        f"--load-format {load.load_format}": not is_dummy(config)
        and not isinstance(get_model_loader(load), DefaultModelLoader),
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--enable-eplb": config.parallel_config.enable_eplb,
        "--weight-transfer-config": config.weight_transfer_config,
    }
    if refused := [name for name, is_on in settings.items() if is_on]:
        raise Error(f"--quantization {NAME} cannot run with {' or '.join(refused)}")
