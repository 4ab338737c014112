"""A Transformers model as the decoder sees it. Whatever might compute anything else is refused."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import refuse
from nybble._base.modules import has_hooks, is_idle_hook
from nybble._core import Error
from nybble._layers.experts import Experts
from nybble._layers.fused import launch, projection, why_not_fusable
from nybble._layers.linear import Linear
from nybble._layers.stack import Stack
from nybble._runtime.adapters import is_adapted, why_not_adaptable, without_wrapper
from nybble._runtime.families import FAMILIES, SEEING, common
from nybble._runtime.spec import FULL, Attention, Rotary

_FIXED_ROPE = ("default", "linear", "llama3", "yarn", "proportional")  # The others change with the length.
_KNOWN = {Linear, Experts, Stack, nn.Linear, nn.Embedding, nn.ModuleList, nn.Conv1d, nn.Dropout, nn.SiLU}
_TYPES = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.bfloat16, torch.float16, torch.float32)}


def _modules_in(*roots: Any) -> list[Any]:
    """As `modules`, but of an adapter only the layer that it wraps."""
    found = [root for root in roots if root is not None]
    for module in found:
        if children := module._modules:
            found += (
                [children["base_layer"]]
                if is_adapted(module)
                else [c for c in children.values() if c is not None]
            )
    return found


def _why_not(module: Any, home: str, device: torch.device, dtype: torch.dtype) -> str:
    kind = type(module)
    if kind not in _KNOWN and kind.__module__ != home:
        is_activation = kind.__module__ == "transformers.activations" and kind.__name__ in common.FUNCTIONS
        if not is_activation and not is_adapted(module):
            return f"expected the family's own modules, found {kind.__name__}"
        if not is_activation and (reason := why_not_adaptable(module)):
            return reason
    if has_hooks(module, is_idle_hook):
        return "expected modules without hooks, found some"
    if kind is nn.Linear and (reason := why_not_fusable(module)):
        return reason
    is_packed = kind is Linear or kind is Stack
    if (weight := module._buffers["_packed"] if is_packed else module._parameters.get("weight")) is None:
        return ""
    suits = (
        is_packed or weight.dtype == dtype or (weight.dtype == torch.float32 and "Router" in kind.__name__)
    )
    if weight.device != device or not suits:
        found = f"{dtype} on {device}, and {weight.dtype} on {weight.device}"
        return f"expected one device and one dtype, found {found}"
    return ""


def draft_tokens(hidden: Tensor) -> int:
    return hidden.shape[1] if hidden.dim() == 3 else 1


class Network:
    """The constructor raises Error, with the reason, for a model that the decoder cannot run."""

    def __init__(self, model: Any) -> None:
        self.model = model = without_wrapper(model)
        self.sees = getattr(getattr(model, "config", None), "model_type", None) in SEEING
        outer = getattr(model, "model", model)
        body = getattr(outer, "language_model", getattr(outer, "text_model", outer)) if self.sees else outer
        self.body, self.head = body, getattr(model, "lm_head", None)
        home = type(body).__module__
        self.family = home.removeprefix("transformers.models.").partition(".modeling_")[0]
        family = FAMILIES.get(self.family)
        is_own = type(model).__module__ == home and type(model).__name__.endswith(("ForCausalLM", "Model"))
        if family is None or not (self.sees or is_own) or not hasattr(body, "embed_tokens"):
            raise Error(f"expected a causal model of a family that it knows, found {type(model).__name__}")
        if has_hooks(model, is_idle_hook) or has_hooks(outer, is_idle_hook):
            raise Error("expected modules without hooks, found some on the model")

        if type(body.norm).__module__ != home:
            raise Error(f"expected the family's own modules, found {type(body.norm).__name__} at model.norm")
        self.like: Tensor = body.norm.weight.detach()
        if self.like.dtype not in _TYPES.get(self.like.device.type, ()):
            found = f"{self.like.dtype} on {self.like.device}"
            raise Error(f"expected 16 bits on a GPU, or up to 32 on the CPU; found {found}")
        device, dtype = self.like.device, self.like.dtype
        for module in _modules_in(body, self.head):
            if reason := _why_not(module, home, device, dtype):
                raise Error(
                    f"{reason} at {next(name for name, own in model.named_modules() if own is module)}"
                )
        self.sublayers = list(family(list(body.layers)[: body.config.num_hidden_layers]))
        self.norm = common.norm(body.norm, next(s.norm.style for s in self.sublayers if s.norm))
        self.has_side = bool(getattr(body, "hidden_size_per_layer_input", 0))
        self.longest = self._longest_with_fixed_frequencies()
        is_joined = any(s.post_norm or getattr(s.operation, "shared", None) for s in self.sublayers)
        if is_joined and (len(self.like) % 8 or len(self.like) > _core.MAX_JOIN_COLS):
            raise Error(
                f"expected a multiple of 8 channels up to {_core.MAX_JOIN_COLS}, found {len(self.like)}"
            )

    def _longest_with_fixed_frequencies(self) -> int | None:
        rotary = self.body.rotary_emb
        types = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else [rotary.rope_type]
        for name, frequencies in rotary._buffers.items():
            if name.endswith("inv_freq") and len(frequencies) % 8:
                raise Error(f"expected rotary channels in steps of 16, found {2 * len(frequencies)}")
        if rotary.rope_type == "longrope":
            return int(rotary.config.rope_parameters["original_max_position_embeddings"])
        if changing := [name for name in types if name not in _FIXED_ROPE]:
            raise Error(
                f"expected rotary frequencies that do not change with the length, found {changing[0]}"
            )
        return None

    @property
    def _must_be_invariant(self) -> bool:
        """Our products with plain weights cannot be, on a GPU."""
        return self.like.is_cuda and _core.is_batch_invariant()

    def why_not_for(self, capacity: int) -> str:
        if self._must_be_invariant and any(
            type(module) in (nn.Linear, Experts) or is_adapted(module)
            for module in _modules_in(self.body.layers)
        ):
            return (
                "expected only packed layers for batch invariance, found a plain one, a router or an adapter"
            )
        if self.longest is None or capacity <= self.longest:
            return ""
        return f"expected at most {self.longest} tokens, after which longrope changes; found {capacity}"

    def rotary(self, capacity: int, positions: Tensor | None = None) -> dict[str, Rotary]:
        """The tables of each kind of attention. Images give `positions` of [3, sequences, capacity]."""
        refuse(self.why_not_for(capacity))
        module, are_shared = self.body.rotary_emb, positions is None
        if positions is None:
            positions = torch.arange(capacity, device=self.like.device)[None]
            positions = positions.expand(3, 1, -1) if hasattr(module, "mrope_section") else positions
        wide, tables = self.like.new_empty(0, dtype=torch.float32), {}
        for kind in {s.operation.kind for s in self.sublayers if isinstance(s.operation, Attention)}:
            has_kinds = isinstance(module.rope_type, dict)
            pairs = len(getattr(module, f"{kind}_inv_freq" if has_kinds else "inv_freq"))
            both = module(wide, positions, kind) if has_kinds else module(wide, positions)
            cos, sin = (table[0 if are_shared else ..., :, :pairs].contiguous() for table in both)
            tables[kind if has_kinds else FULL] = Rotary(cos, sin)
        return tables

    def side(self, embeddings: Tensor, ids: Tensor | None, looked_up: Tensor | None = None) -> Tensor | None:
        """Gemma 4's embeddings for each block, side by side."""
        if not self.has_side:
            return None
        if looked_up is None:
            looked_up = self.body.get_per_layer_inputs(ids, embeddings)
        side: Tensor = self.body.project_per_layer_inputs(embeddings, looked_up)
        return side.flatten(-2)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of [sequences, width], or of drafts [sequences, tokens, width], summed as single steps are."""
        head: Any = self.head
        tokens = draft_tokens(hidden)
        if self._reads_head(len(hidden)) or (tokens > 1 and type(head) is Linear):
            logits = launch(hidden, [projection(head, hidden.dtype)], swiglu=False, draft_tokens=tokens)
        else:
            logits = head(hidden)
        return logits if (cap := self._cap) is None else (logits / cap).tanh_().mul_(cap)

    def has_bare_head(self, sequences: int) -> bool:
        """Whether the logits are the library's product with a plain weight, and nothing more."""
        head: Any = self.head
        return self._reads_head(sequences) and head.bias is None and self._cap is None

    def _reads_head(self, sequences: int) -> bool:
        """For so few rows the library reads a plain head faster than PyTorch does."""
        few = 16 if self.like.is_cuda else 0 if self.like.dtype == torch.float16 else 4
        return type(self.head) is nn.Linear and sequences <= few and not self._must_be_invariant

    @property
    def _cap(self) -> float | None:
        """Gemma 3 applies it only without its tower."""
        is_applied = self.model.config.model_type in ("gemma3_text", "gemma4", "gemma4_text")
        return self.body.config.final_logit_softcapping if is_applied else None

    def signature(self) -> list[object]:
        """Of what a step runs outside the sublayers. Their own is `_core.Model.signature`."""
        outside = [
            child for name, child in self.body._modules.items() if name not in ("layers", "rotary_emb")
        ]
        parts: list[object] = [self._cap]
        for module in (own for root in (*outside, self.head) if root is not None for own in root.modules()):
            if isinstance(module, Linear):
                parts.append(module.projection(self.like.dtype).signature)
            tensors = (*module._parameters.values(), *module._buffers.values())
            parts += [(one.data_ptr(), one.shape, one.stride()) for one in tensors if one is not None]
            if is_adapted(module):
                parts.append(object())  # It equals no other.
        return parts
