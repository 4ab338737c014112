"""The scales that a checkpoint gives for an FP8 cache."""

import json
import re

import torch
from torch import Tensor

from nybble._files.unused import Unused
from nybble._runtime.network import Network
from nybble._runtime.spec import Attention

# A tower's blocks and a draft block have other names.
_NAME = re.compile(
    r"(?:(?:model|language_model|text_model)\.)*layers\.(\d+)\.self_attn\.(?:attn\.|[kv]_proj\.)?([kv])(?:_scale)?"
)


def stored_scales(network: Network) -> dict[tuple[int, str], Tensor]:
    """By the index of a cache, and "k" or "v"."""
    # Reading a checkpoint moves single scales into its settings. Those for each head stay tensors.
    settings = json.loads(getattr(getattr(network.model, "hf_quantizer", None), "settings", "{}"))
    stored = Unused.of(network.model).tensors | settings.get("kv_scales", {})
    blocks = [index for index, layer in enumerate(network.body.layers) if "self_attn" in layer._modules]
    attentions = [own for sublayer in network.sublayers if isinstance(own := sublayer.operation, Attention)]
    caches = {
        block: own.cache for block, own in zip(blocks, attentions, strict=False) if own.source != "cached"
    }
    return {
        (caches[int(found[1])], found[2]): torch.as_tensor(scale, dtype=torch.float32, device="cpu").flatten()
        for name, scale in stored.items()
        if (found := _NAME.fullmatch(name)) and int(found[1]) in caches
    }
