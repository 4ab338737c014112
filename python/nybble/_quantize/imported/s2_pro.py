"""Applies S2-Pro's scaling reports and learned roundings. The layers in them are rounded by its rule."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error, Recipe, Weight
from nybble._ops.weight import dense, with_codes
from nybble._quantize.imported.s2_pro_scaling import Scaling, ScalingReport, tensors_in
from nybble._quantize.packing import Outcome, Packed, packed_linear
from nybble._quantize.rounding import transforms
from nybble._quantize.rounding.weights import Rounded, clipped

_GATE = re.compile(r"(?:.*\.)?layers\.(\d+)\.feed_forward\.w1")
_LEARNED_PARTS = ("qdata", "block_scale", "tensor_scale")

File = str | os.PathLike[str] | None


def _changed_weights(first: Weight, second: Weight) -> int:
    """Those whose codes differ, but for the sign of zero."""
    a, b = (torch.stack([weight.codes & 15, weight.codes >> 4]) for weight in (first, second))
    return int(((a != b) & ((a | b) != 8)).sum())


def _with_learned_codes(weight: Weight, learned: dict[str, Tensor]) -> Weight:
    """The file has the high nibble first, and its block scales in tiles of 128 x 4."""
    if missing := [part for part in _LEARNED_PARTS if part not in learned]:
        raise Error(f"expected its {missing[0]}, found none")
    codes, block_scales, tensor_scale = (learned[part] for part in _LEARNED_PARTS)
    rows, blocks = weight.block_scales.shape
    if (codes.dtype, codes.shape) != (torch.uint8, weight.codes.shape):
        raise Error(
            f"expected qdata of torch.uint8 {list(weight.codes.shape)}, "
            f"found {codes.dtype} {list(codes.shape)}"
        )
    if tensor_scale.numel() != 1 or tensor_scale.item() != weight.row_scales[0].item():
        raise Error(
            f"expected the layer's own tensor_scale, {weight.row_scales[0].item()}, "
            f"found {tensor_scale.flatten()[:4].tolist()}"
        )
    height, width = rows + -rows % 128, blocks + -blocks % 4
    if block_scales.itemsize != 1 or block_scales.numel() != height * width:
        raise Error(
            f"expected a block_scale of {height} x {width} bytes, "
            f"found {block_scales.dtype} {list(block_scales.shape)}"
        )
    tiles = block_scales.view(torch.uint8).view(height // 128, width // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
    if differing := int((tiles.reshape(height, width)[:rows, :blocks] != weight.block_scales).sum()):
        raise Error(f"expected the layer's own block_scale, found {differing} of {rows * blocks} that differ")
    return with_codes(weight, codes << 4 | codes >> 4)


def _packed(
    name: str, like: Tensor, recipe: Recipe, scaling: Scaling | None, learned: dict[str, Tensor] | None
) -> Packed:
    if recipe.has_options:
        raise Error("expected its options from S2-Pro's files, found some in its rule too")
    source, transform, extras = like.detach().cpu(), None, {}
    weight = before = _core.quantize_as_comfy(source)
    if scaling:
        part = name.rpartition(".")[2]
        source = source.float() * scaling.scales
        values, extras = clipped(source, scaling.clip), dict(scaling.corrections[part])
        if scaling.hadamard:
            transform = transforms.hadamard(scaling.hadamard, values.device)
            values, extras = transform.of_weight(values), extras | transform.extras
        weight = _core.quantize_as_comfy(values.bfloat16(), scaling.tensor_scales[part])
    if learned is not None:
        before, weight = weight, _with_learned_codes(weight, learned)

    computed = transform.undone(dense(weight)) if transform else dense(weight)
    if rank := len(extras.get("low_rank_down", ())):
        computed += extras["low_rank_up"].float() @ extras["low_rank_down"].float()
    if channels := len(extras.get("sparse_indices", ())):
        computed.index_add_(1, extras["sparse_indices"], extras["sparse_weight"].float())
    recipe = Recipe(recipe.format, recipe.activations, recipe.exact_tokens, rank, channels)
    module, report = packed_linear(name, like, source, Rounded(weight, extras, computed), recipe)
    return Packed(module, replace(report, changed_weights=_changed_weights(before, weight)))


def _learned_by_layer(path: Path, names: list[str]) -> dict[str, dict[str, Tensor]]:
    short = {_core.s2_pro_name(name): name for name in names}
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors_in(path).items():
        module, _, part = _core.s2_pro_name(key).rpartition(".")
        matches = (
            [short[module]] if module in short else [n for s, n in short.items() if s.endswith(f".{module}")]
        )
        if part not in _LEARNED_PARTS or len(matches) != 1:
            raise Error(f"{path}: expected {', '.join(_LEARNED_PARTS)} of layers that get nvfp4, found {key}")
        found.setdefault(matches[0], {})[part] = tensor
    if not found:
        raise Error(f"{path}: expected learned codes, found no tensor")
    return found


def apply_files(
    recipes: Mapping[str, Recipe],
    tensor_of: Callable[[str], Tensor],
    scaling_report: File,
    learned_rounding: File,
) -> Outcome:
    outcome, names = Outcome(), [name for name, recipe in recipes.items() if recipe.format == "nvfp4"]
    scalings: dict[str, Scaling] = {}
    if scaling_report:
        report = ScalingReport(Path(scaling_report))
        gates = {int(at[1]): name for name in names if (at := _GATE.fullmatch(_core.s2_pro_name(name)))}
        if not gates.keys() & report.results.keys():
            raise Error(
                f"{scaling_report}: expected results for layers whose feed_forward.w1 gets nvfp4, found none"
            )
        for layer in sorted(gates.keys() & report.results.keys()):
            block = gates[layer].removesuffix("feed_forward.w1")
            parts = {part: f"{block}feed_forward.{part}" for part in ("w1", "w3")}
            if parts["w3"] not in names:
                raise Error(
                    f"{parts['w3']}: expected it in nvfp4 like w1, since the report scales their input"
                )
            scaling = report.scaling(
                layer, {part: tensor_of(f"{n}.weight").detach().cpu() for part, n in parts.items()}
            )
            scalings |= dict.fromkeys(parts.values(), scaling)
            norm = tensor_of(key := f"{block}ffn_norm.weight").detach()
            outcome.changed[key] = (norm.cpu().float() / scaling.scales).bfloat16().to(norm)
        for layers, text in (
            (gates.keys() - report.results.keys(), "has no result for these layers in nvfp4"),
            (report.results.keys() - gates.keys(), "is not applied to these layers, which do not get nvfp4"),
        ):
            outcome.notes += [f"the scaling report {text}: {', '.join(map(str, sorted(layers)))}"] * bool(
                layers
            )

    learned = _learned_by_layer(Path(learned_rounding), names) if learned_rounding else {}
    for name in filter((scalings | learned).__contains__, names):
        with naming(f"{learned_rounding}: {name}" if name in learned else name):
            like = tensor_of(f"{name}.weight")
            outcome.layers[name] = _packed(name, like, recipes[name], scalings.get(name), learned.get(name))
    for what, touched in (
        ("the scaling report", scalings.keys() - learned.keys()),
        ("learned rounding", learned.keys()),
    ):
        if reports := [outcome.layers[name].report for name in touched]:
            changed, weights = sum(r.changed_weights or 0 for r in reports), sum(r.weights for r in reports)
            outcome.notes.append(
                f"{what} changed the codes of {changed} of {weights} weights in {len(reports)} layers"
            )
    return outcome
