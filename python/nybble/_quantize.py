"""Quantising a model in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from . import _core
from ._core import Error
from ._dense_experts import DenseExperts, holds_experts
from ._errors import naming
from ._experts import Experts
from ._linear import Linear
from ._slabs import slabs


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each linear layer or module of experts that was left as it was."""

    def __str__(self) -> str:
        before = sum(layer.bytes_before for layer in self.layers) / 1e6
        after = sum(layer.bytes_after for layer in self.layers) / 1e6
        lines = [f"{len(self.layers)} layers quantised, {before:.1f} MB -> {after:.1f} MB"]
        return "\n".join(
            lines + [f"not quantised: {name} ({reason})" for name, reason in self.skipped.items()]
        )


def quantize_(model: nn.Module, format: str = "nvfp4", *, ignore: Iterable[str] = ()) -> Report:
    """Replaces `model`'s `torch.nn.Linear` layers and stacked experts with packed ones, one at a time.

    `ignore` holds shell patterns of module names. If a weight cannot be quantised, nothing is changed.
    """
    if isinstance(model, nn.Linear):
        raise Error("expected a module that contains linear layers, found one alone: use Linear.from_float")
    if holds_experts(model):
        raise Error("expected a module that contains experts, found them alone: use Experts.from_float")
    chosen, skipped = _select(model, format, [ignore] if isinstance(ignore, str) else list(ignore))
    if not chosen:
        raise Error(
            f"expected torch.nn.Linear layers that {format} can hold, found none\n{Report([], skipped)}"
        )
    for names in chosen:
        _check_values(names[0], model.get_submodule(names[0]))

    report = Report([], skipped)
    weights = [model.get_submodule(names[0])._parameters.get("weight") for names in chosen]
    memory = slabs([(_core.packed_bytes((format, *w.shape)), w.device) for w in weights if w is not None])  # type: ignore[arg-type]
    del weights
    for names in chosen:
        old = model.get_submodule(names[0])
        new: nn.Module
        if isinstance(old, nn.Linear):
            with naming(f"{names[0]}.weight"):
                new = Linear.from_float(old, format)
            new._packed = next(memory).copy_(new._packed)
            sizes = old.weight.nbytes, new._packed.nbytes
        else:
            with naming(names[0]):
                new = Experts.from_float(old, format)
            sizes = (
                sum(w.nbytes for w in _weights_of(old).values()),
                sum(s._packed.nbytes for s in new._stacks),
            )
        for name in names:
            model.set_submodule(name, new)
        report.layers.append(LayerReport(names[0], format, *sizes))
    if _is_transformers_model(model):
        from ._transformers import mark_as_packed

        mark_as_packed(model)
    return report


def _is_transformers_model(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def _select(model: nn.Module, format: str, ignore: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each layer to quantise (a shared one has several), and the reasons for the rest."""
    block = _core.block_size(format)
    names: dict[nn.Module, list[str]] = {}
    used_elsewhere: set[nn.Parameter] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or holds_experts(module):
            names.setdefault(module, []).append(name)
        else:
            used_elsewhere.update(module.parameters(recurse=False))
    for pattern in ignore:
        if not any(_core.matches(pattern, name) for aliases in names.values() for name in aliases):
            raise Error(f"no linear layer matches the pattern {pattern!r}")

    def reason_to_keep(module: nn.Module, aliases: list[str]) -> str:
        if any(_core.matches(pattern, name) for pattern in ignore for name in aliases):
            return "ignored by request"
        if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
            return f"a {type(module).__name__}, which may do more than a Linear"
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return "it has hooks, which a replacement would lose"
        if _is_transformers_model(model) and (reason := _core.reason_to_keep(aliases[0])):
            return reason
        if not used_elsewhere.isdisjoint(_weights_of(module).values()):
            return "its weight is tied to another module's"
        try:
            weights = [module.weight] if isinstance(module, nn.Linear) else DenseExperts(module).weights
        except Error as error:
            return str(error)
        return f"its width is not a multiple of {block}" if any(w.shape[-1] % block for w in weights) else ""

    reasons = {aliases[0]: reason_to_keep(module, aliases) for module, aliases in names.items()}
    chosen = [aliases for aliases in names.values() if not reasons[aliases[0]]]
    return chosen, {name: reason for name, reason in reasons.items() if reason}


def _weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: weight for name, weight in module.named_parameters(recurse=False) if not name.endswith("bias")
    }


def _check_values(name: str, module: nn.Module) -> None:
    for leaf, weight in _weights_of(module).items():
        with naming(f"{name}.{leaf}"):
            if weight.is_meta:
                raise Error("expected a weight with values, found one on the meta device")
            _core.max_abs(weight.detach().contiguous())
