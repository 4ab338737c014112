"""`method="calibrated"`: runs the model on samples, and rounds each layer against the inputs that it gets.

Blocks go one at a time, with two copies of the hidden states: the original's, and those of the model as far
as it has been rounded. So a layer also makes up for the errors before it. Layers outside a chain of blocks
are measured in passes through the whole, unchanged model.

The states always move on by what a block's packed layers hold. So they are the same, bit for bit, whether
that block has just been rounded or comes from the journal of an earlier run.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._base.memory import free_bytes
from nybble._base.precision import tf32
from nybble._base.terminal import counted
from nybble._core import Recipe
from nybble._files.on_disk import in_memory
from nybble._layers.dense_experts import DenseExperts, routed_call
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear
from nybble._ops.weight import dense
from nybble._quantize.guidance import Guidance
from nybble._quantize.journal import Journal
from nybble._quantize.merged import SharedMaxima, rounded_together
from nybble._quantize.packing import ExpertsPacker, Outcome, Routed, packed_linear
from nybble._quantize.rounding.feedback import Feedback
from nybble._quantize.rounding.moments import Moments
from nybble._quantize.rounding.weights import round_together
from nybble._quantize.selection import check_values, names_of_layers, weights_of
from nybble._quantize.smoothing import best_scales, find_fold, for_rounded_input
from nybble._quantize.stages import Block, Call, Chain, Enough, Tensors, as_chain, watching

_MOMENTS_BYTES = 2 << 30  # Gathered in one pass.
_STATES_SHARE = 1 / 4  # Of a GPU's free memory. Larger hidden states wait in host memory.

Group = tuple[str, ...]  # Layers that take the same input.


class Calibration:
    """`foldable` names the parameters that may take in channel scales; by default, any that is not shared.

    Without `holds_layers`, the layers of blocks are left to the journal, and are not in the outcome.
    """

    def __init__(
        self,
        model: nn.Module,
        recipes: Mapping[str, Recipe],
        device: str | None,
        foldable: Collection[str] | None = None,
        journal: Journal | None = None,
        holds_layers: bool = True,
        guidance: Guidance | None = None,
    ) -> None:
        self._model, self._recipes, self._device = model, recipes, device
        self._layers = {name: model.get_submodule(name) for name in recipes}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self._foldable = {
            name
            for name, p in model.named_parameters()
            if uses[p] == 1 and (foldable is None or name in foldable)
        }
        self._journal, self._holds_layers, self._maxima = journal, holds_layers, SharedMaxima(recipes)
        self._outcome, self._done = Outcome(), set[str]()
        self._states_fit, self._guidance = False, guidance or Guidance()

    @torch.no_grad()
    def run(self, samples: list[Call]) -> Outcome:
        shared = {names[0] for names in names_of_layers(self._model).values() if len(names) > 1}
        device = None if self._device is None else torch.device(self._device)
        if self._journal:
            self._journal.begin(self._recipes, samples)
        for name, module in self._model.named_modules():
            if not isinstance(module, nn.ModuleList | nn.Sequential):
                continue
            inside = {
                layer for layer in self._waiting() if f".{layer}".startswith(f".{name}." if name else ".")
            } - shared
            if inside and (chain := as_chain(self._model, name, samples, device)):
                self._run_chain(chain, inside)

        def run_all() -> None:
            for args, kwargs in samples:
                self._model(*args, **kwargs)

        rest: list[Group] = [(name,) for name in self._waiting()]
        for wave in counted(list(self._waves(rest)), "calibrating, in passes through the whole model"):
            with in_memory(nn.ModuleList(self._layers[name] for (name,) in wave)):
                for (name,) in wave:
                    check_values(name, self._layers[name])
                self._round_wave(wave, run_all, {}, {}, self._outcome)
        return self._outcome

    def _waiting(self) -> list[str]:
        return [name for name in self._recipes if name not in self._done]

    def _run_chain(self, chain: Chain, names: set[str]) -> None:
        device, size = chain.blocks[0].device, 8 * sum(x.numel() for x in chain.inputs)
        self._states_fit = device.type != "cuda" or size < _STATES_SHARE * free_bytes(device)
        originals, states = list(chain.inputs), list(chain.inputs)
        last = max(i for i, block in enumerate(chain.blocks) if not names.isdisjoint(block.modules))
        for block in counted(chain.blocks[: last + 1], "calibrating blocks"):
            own = [name for name in block.modules if name in names]
            with in_memory(block.module), tf32(True):
                outcome = self._outcome_of(block, own, originals, states) if own else Outcome()
                if block is not chain.blocks[last]:
                    tensors = block.tensors()
                    self._advance(block, tensors, originals)
                    self._advance(block, tensors | self._values_in(outcome, block.device), states)
                    del tensors
            self._done.update(own)
            self._outcome.layers |= outcome.layers if self._holds_layers else {}
            self._outcome.changed |= outcome.changed
            self._outcome.uncalibrated += outcome.uncalibrated

    def _advance(self, block: Block, tensors: Tensors, stream: list[Tensor]) -> None:
        for batch, x in enumerate(stream):
            stream[batch] = self._parked(block.run(tensors, batch, x))

    def _parked(self, x: Tensor) -> Tensor:
        return x if self._states_fit else x.cpu()

    def _values_in(self, outcome: Outcome, device: torch.device) -> Tensors:
        """The model's tensors that it replaces, in float32."""
        values = {name: value.to(device, torch.float32) for name, value in outcome.changed.items()}
        for name, (packed, _) in outcome.layers.items():
            values |= _values_of(name, packed, self._layers[name], device)
        return values

    def _outcome_of(
        self, block: Block, names: list[str], originals: list[Tensor], states: list[Tensor]
    ) -> Outcome:
        if self._journal and (recalled := self._journal.recall(block.name, self._model)):
            return recalled
        outcome = self._round_block(block, names, originals, states)
        if self._journal:
            self._journal.keep(block.name, outcome)
        return outcome

    def _round_block(
        self, block: Block, names: list[str], originals: list[Tensor], states: list[Tensor]
    ) -> Outcome:
        """`tensors` gain channel scales, and `rounded` is a copy that gains the rounded weights."""
        for name in names:
            check_values(name, self._layers[name])
        tensors, outcome = block.tensors(), Outcome()
        order, groups, aligned = self._trace(block, tensors, names, states[0])
        outcome.changed = self._smooth(block, tensors, order, aligned, states)
        rounded = dict(tensors)
        for group in aligned:
            moments = Moments()
            closes = group == (order[-1],) and self._adds_to_output(block, tensors, group[0], states[0])
            for batch, (original, state, costs) in enumerate(
                zip(originals, states, self._guidance.token_costs(group, states), strict=True)
            ):
                x, y = block.look(rounded, batch, state, group[0], closes)
                x0, y0 = block.look(tensors, batch, original, group[0], closes)
                with naming(group[0]):
                    if x.shape != x0.shape:
                        moments.add(x)
                    elif closes:
                        moments.add(x, shortfall=y0 - y, costs=costs)
                    else:
                        moments.add(x, x0, costs=costs)
            self._round_linears(group, moments, tensors, rounded, outcome)

        def run_all() -> None:
            for batch, x in enumerate(states):
                with suppress(Enough):
                    block.run(rounded, batch, x)

        for wave in self._waves([group for group in groups if group not in aligned]):
            self._round_wave(wave, run_all, tensors, rounded, outcome)
        return outcome

    @tf32(False)
    def _adds_to_output(self, block: Block, tensors: Tensors, name: str, x: Tensor) -> bool:
        """Whether a layer's result reaches the block's output as it is, as through a residual stream.

        Such a layer can also make up for the errors that the stream carries.
        """
        layer = self._layers[name]
        before = block.run(tensors, 0, x)
        if layer.out_features != x.shape[-1] or before.shape != x.shape:
            return False
        nudge = before.abs().amax(-1, keepdim=True) * torch.linspace(-1, 1, x.shape[-1]).to(before)
        with layer.register_forward_hook(lambda _, __, y: y + nudge.reshape(y.shape)):
            after = block.run(tensors, 0, x)
        return bool((after - before - nudge).norm() < 1e-4 * nudge.norm())

    def _trace(
        self, block: Block, tensors: Tensors, names: list[str], x: Tensor
    ) -> tuple[list[str], list[Group], list[Group]]:
        """The modules with a weight as they ran; the groups; and those that get each token once, in place."""
        inputs: dict[str, list[Tensor | None]] = {}

        def see(name: str, call: Call) -> None:
            inputs.setdefault(name, []).append(call.on(self._layers[name])[0] if name in names else None)

        with watching({name: m for name, m in block.modules.items() if f"{name}.weight" in tensors}, see):
            block.run(tensors, 0, x)
        sharing: dict[tuple[int, ...], Group] = {}
        for name in filter(names.__contains__, inputs):
            key = tuple(map(id, inputs[name]))
            sharing[key] = (*sharing.get(key, ()), name)

        def is_aligned(name: str) -> bool:
            first, *again = inputs[name]
            whole = first is not None and first.shape[:-1].numel() == x.shape[:-1].numel()
            return whole and not again and _core.name_for_policy(name) == name

        groups = [*sharing.values(), *((name,) for name in names if name not in inputs)]
        return list(inputs), groups, [group for group in sharing.values() if is_aligned(group[0])]

    def _smooth(
        self, block: Block, tensors: Tensors, order: list[str], groups: list[Group], states: list[Tensor]
    ) -> Tensors:
        """Returns the norms and biases that have changed, as the model would hold them."""

        @tf32(False)
        def results_of(group: Group, given: Tensors) -> list[Tensor]:
            results: list[Tensor] = []
            with self._layers[group[0]].register_forward_hook(lambda _, __, y: results.append(y.clone())):
                results.append(block.run(given, 0, states[0]))
            return results

        def may_change(name: str) -> bool:
            own = [key for key in (f"{name}.weight", f"{name}.bias") if key in tensors]
            is_packed = any(name in group for group in groups)
            return (is_packed or tensors[own[0]].dim() == 1) and self._foldable.issuperset(own[is_packed:])

        folds = {}
        for group in groups:
            recipe = self._recipes[group[0]]
            if (
                _core.Format(recipe.format).element_bits == 4 and not recipe.rotations
            ):  # Rotations have scales of their own.
                earlier = list(filter(may_change, order[: order.index(group[0])]))
                if fold := find_fold(group, earlier, tensors, block.modules, partial(results_of, group)):
                    folds[group[0]] = fold, Moments()
        vectors: Tensors = {}
        if not folds:
            return vectors

        costs = {
            name: iter(self._guidance.token_costs(fold.consumers, states))
            for name, (fold, _) in folds.items()
        }

        def see(name: str, call: Call) -> None:
            with naming(name):
                folds[name][1].add(call.on(self._layers[name])[0], costs=next(costs[name]))
            if name == next(reversed(folds)):
                raise Enough

        for batch, x in enumerate(states):
            with watching({name: self._layers[name] for name in folds}, see):
                block.run(tensors, batch, x)
        for name, (fold, moments) in reversed(folds.items()):  # A producer's rows settle before its columns.
            if not moments:
                continue
            format, dtype = (
                self._recipes[name].format,
                self._model.get_parameter(f"{fold.producer}.weight").dtype,
            )
            scales = best_scales(fold, tensors, Feedback(moments.hessian(), format).costs(), format)
            if (input_costs := self._guidance.input_costs(fold.consumers, tensors)) is not None:
                scales = for_rounded_input(fold, scales, moments.squares(), input_costs)
            self._guidance.divide_rows(fold.producer, scales)
            tensors |= (changed := fold.applied(tensors, scales, dtype))
            for key, value in changed.items():
                if value.dim() == 1:
                    vectors[key] = value.to(self._model.get_parameter(key))
        return vectors

    def _waves(self, groups: list[Group]) -> Iterator[list[Group]]:
        wave: list[Group] = []
        size = 0
        for group in groups:
            layer = self._layers[group[0]]
            needs = 4 * layer.in_features**2 if isinstance(layer, nn.Linear) else _MOMENTS_BYTES
            if wave and size + needs > _MOMENTS_BYTES:
                yield wave
                wave, size = [], 0
            wave, size = [*wave, group], size + needs
        if wave:
            yield wave

    def _round_wave(
        self,
        wave: list[Group],
        run_all: Callable[[], None],
        tensors: Tensors,
        rounded: Tensors,
        outcome: Outcome,
    ) -> None:
        """For layers whose tokens may differ from the original's. `tensors` is empty outside blocks."""
        moments = {group[0]: Moments() for group in wave}
        routed: list[list[Tensor]] = []

        def see(name: str, call: Call) -> None:
            x, *routing = routed_call(self._layers[name], call.on(self._layers[name]))
            if routing:
                parts = [part.reshape(-1, part.shape[-1]) for part in (x, *routing)]
                chosen = (parts[1] >= 0).any(1)
                routed.append([self._parked(part[chosen]) for part in parts])
                if tensors:  # Nothing later in the block is wanted.
                    raise Enough
            else:
                with naming(name):
                    moments[name].add(x.to(self._device or self._layers[name].get_parameter("weight").device))

        with watching({name: self._layers[name] for name in moments}, see):
            run_all()
        for group in wave:
            if isinstance(self._layers[group[0]], nn.Linear):
                self._round_linears(group, moments.pop(group[0]), tensors, rounded, outcome)
            else:
                self._round_experts(group[0], routed, tensors, rounded, outcome)

    def _round_linears(
        self, group: Group, moments: Moments, tensors: Tensors, rounded: Tensors, outcome: Outcome
    ) -> None:
        def current(key: str) -> Tensor:
            return tensors.get(key, self._model.get_parameter(key))

        outcome.uncalibrated += () if moments else group
        for together in rounded_together({name: self._recipes[name] for name in group}):
            guide = self._guidance.take(together)
            names = list(guide.heights) if guide else together
            own, recipe = (
                [self._model.get_parameter(f"{name}.weight") for name in names],
                self._recipes[names[0]],
            )
            sources = [current(f"{name}.weight").to(self._device) for name in names]
            with naming(names[0]):
                results = round_together(
                    sources, recipe, True, moments, self._maxima.of(names, current), guide
                )
                for name, like, source, result in zip(names, own, sources, results, strict=True):
                    outcome.layers[name] = packed_linear(name, like, source, result, recipe, moments.largest)
                    if tensors:
                        rounded[f"{name}.weight"] = result.dense

    def _round_experts(
        self, name: str, calls: list[list[Tensor]], tensors: Tensors, rounded: Tensors, outcome: Outcome
    ) -> None:
        layer = self._layers[name]
        packer = ExpertsPacker(name, layer, self._recipes[name], True, self._device)
        nothing = torch.empty(0, 1, device="cpu")
        routed = (
            Routed(*map(torch.cat, zip(*calls, strict=True))) if calls else Routed(nothing, nothing, nothing)
        )
        outcome.layers[name] = packer.pack(routed)
        outcome.uncalibrated += packer.uncalibrated
        if tensors:
            rounded |= _values_of(
                name, outcome.layers[name].module, layer, tensors[f"{name}.down_proj"].device
            )


def _values_of(name: str, packed: Linear | Experts, old: nn.Module, device: torch.device) -> Tensors:
    """The weights that make `old` compute as the packed module does."""
    if isinstance(packed, Linear):
        return {f"{name}.weight": packed.dequantize().to(device)}
    stacks = {
        leaf: torch.empty(w.shape, dtype=torch.float32, device=device) for leaf, w in weights_of(old).items()
    }
    for view, stack in zip(DenseExperts(old).views(stacks.__getitem__), packed.stacks, strict=True):
        for expert in range(packed.num_experts):
            view[expert] = dense(stack.get(expert))
    return {f"{name}.{leaf}": stack for leaf, stack in stacks.items()}
