"""The families of Transformers that the decoder runs. Each maps a model's blocks to sublayers."""

from collections.abc import Callable, Iterator
from typing import Any

from nybble._runtime.families import gemma, gpt_oss, llama, qwen_hybrids
from nybble._runtime.spec import Sublayer

# By the name of their package in transformers.models.
FAMILIES: dict[str, Callable[[list[Any]], Iterator[Sublayer]]] = {
    **llama.FAMILIES,
    **gpt_oss.FAMILIES,
    **gemma.FAMILIES,
    **qwen_hybrids.FAMILIES,
}

# These put their images among the embeddings of a prompt, and add nothing after the language model.
SEEING = (
    *("llava", "llava_next", "llava_onevision", "mistral3", "internvl", "idefics3", "smolvlm", "mage_vl"),
    *("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"),
)
