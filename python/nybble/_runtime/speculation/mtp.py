"""The block for multi-token prediction (MTP) in checkpoints of Qwen3-Next and Qwen3.5.

From the model's hidden state at token t and the embedding of token t + 1, it predicts token t + 2.
Transformers' classes pass over its tensors, so it is built here from those that loading has kept.
"""

import copy
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nybble._core import Error, Format
from nybble._files.unused import Unused
from nybble._layers.dense_experts import holds_experts
from nybble._layers.experts import Experts
from nybble._layers.fused import Norm
from nybble._layers.linear import Linear
from nybble._runtime.families import qwen_hybrids
from nybble._runtime.network import Network
from nybble._runtime.spec import FULL

# Only drafts depend on these. The head is most of what a draft reads.
_BLOCK_FORMAT, _HEAD_FORMAT = "fp8", "nvfp4"


class MtpBlock(nn.Module):
    """Its modules have the checkpoint's names."""

    _built: ClassVar[WeakKeyDictionary[Any, "MtpBlock"]] = WeakKeyDictionary()

    @classmethod
    def of(cls, target: Network) -> "MtpBlock":
        """It is built once for a model, and again if that has moved."""
        block = cls._built.get(target.model)
        if block is None or block.place != (target.like.device, target.like.dtype):
            with torch.inference_mode(False), torch.no_grad():
                block = cls._built[target.model] = cls(target)
        return block

    def __init__(self, target: Network) -> None:
        super().__init__()
        body, like = target.body, target.like
        if target.family not in qwen_hybrids.FAMILIES:
            raise Error(f"expected Qwen3-Next or Qwen3.5 for use_mtp, found {type(target.model).__name__}")
        self.place, self.identity = (like.device, like.dtype), object()
        config = copy.copy(body.config)
        config.layer_types, config.mlp_only_layers, config.decoder_sparse_step = [FULL], [], 1
        with torch.device("meta"):
            self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
                type(body.norm)(len(like), config.rms_norm_eps) for _ in range(3)
            )
            self.fc: nn.Module = nn.Linear(2 * len(like), len(like), bias=False)
            self.layers = nn.ModuleList([type(body.layers[0])(config, 0)])
        self.eval()
        stored = Unused.of(target.model)
        for name, module in list(self.named_modules()):
            for leaf, wanted in list(module.named_parameters(recurse=False)):
                values = _read(stored, f"mtp.{name}.{leaf}", wanted.shape).to(like)
                setattr(module, leaf, nn.Parameter(values, requires_grad=False))
            if holds_experts(module):
                self.set_submodule(name, Experts.from_float(module, _BLOCK_FORMAT))
            elif type(module) is nn.Linear and module.out_features > 1:  # Not the shared expert's gate.
                self.set_submodule(name, Linear.from_float(module, _BLOCK_FORMAT))
        head: Any = target.head
        can_pack = type(head) is nn.Linear and len(like) % Format(_HEAD_FORMAT).block_size == 0
        self.head = Linear.from_float(head, _HEAD_FORMAT) if can_pack else None

    def network(self, target: Network) -> Network:
        """It shares the model's embeddings and rotary positions."""
        own = copy.copy(target)
        own.sublayers = list(qwen_hybrids.FAMILIES[target.family](list(self.layers)))
        own.norm = Norm(self.norm.weight, self.norm.eps, target.norm.style)
        own.head = self.head or target.head
        return own

    def joined(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        both = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1)
        x: Tensor = self.fc(both)
        return x


def _read(stored: Unused, key: str, shape: torch.Size) -> Tensor:
    """A stack of experts may be stored as it is, or as separate layers."""
    module, _, leaf = key.rpartition(".")
    if key in stored.tensors:
        values = stored.tensors[key]
    elif module in stored.packed:
        values = stored.packed[module].dequantize()
    elif module.endswith(".experts"):
        parts = ("gate", "up") if leaf == "gate_up_proj" else ("down",)
        each = torch.Size([shape[1] // len(parts), shape[2]])
        keys = [f"{module}.{expert}.{part}_proj.weight" for expert in range(shape[0]) for part in parts]
        values = torch.cat([_read(stored, one, each) for one in keys]).view(shape)
    else:
        raise Error(f"expected {key} from a checkpoint that nybble has loaded, for use_mtp; found none")
    if values.shape != shape:
        raise Error(f"{key}: expected shape {list(shape)}, found {list(values.shape)}")
    return values
