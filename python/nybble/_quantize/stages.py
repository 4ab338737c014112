"""Running a model one block at a time, on copies of its tensors, so that calibration changes nothing."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Tensors = dict[str, Tensor]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, module: nn.Module) -> tuple[Any, ...]:
        """The arguments by position, however they were passed."""
        return inspect.signature(module.forward).bind(*self.args, **self.kwargs).args


class Enough(Exception):
    """Ends a forward pass once it has shown what was wanted."""


def hidden_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def watching(modules: Mapping[str, nn.Module], see: Callable[[str, Call], None]) -> Iterator[None]:
    """`see` gets each call before it runs, and may raise Enough."""
    with ExitStack() as hooks, suppress(Enough):
        for name, module in modules.items():
            hook = lambda _, args, kwargs, name=name: see(name, Call(args, kwargs))  # noqa: E731
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


class Block:
    """It runs in float32 on `device`. Its tensors and modules go by their names in the model."""

    def __init__(self, name: str, module: nn.Module, calls: list[Call], device: torch.device) -> None:
        self.name, self.module, self.device = name, module, device
        self._prefix, self._calls = f"{name}.", calls
        self.modules = dict(module.named_modules(prefix=name))

    def tensors(self) -> Tensors:
        own = (*self.module.named_parameters(), *self.module.named_buffers())
        return {self._prefix + name: self._widened(tensor) for name, tensor in own}

    def run(self, tensors: Tensors, batch: int, hidden: Tensor) -> Tensor:
        args, kwargs = tree_map_only(Tensor, self._widened, self._calls[batch])
        own = {name.removeprefix(self._prefix): tensor for name, tensor in tensors.items()}
        output = torch.func.functional_call(self.module, own, (self._widened(hidden, True), *args), kwargs)
        result: Tensor = hidden_of(output)
        return result

    def look(
        self, tensors: Tensors, batch: int, hidden: Tensor, layer: str, to_the_end: bool
    ) -> tuple[Tensor, Tensor]:
        """A layer's input and, if the block runs on past it, the block's output. Either may be empty."""
        x = y = hidden.new_empty(0)

        def see(name: str, call: Call) -> None:
            nonlocal x
            x = call.on(self.modules[name])[0].clone()
            if not to_the_end:
                raise Enough

        with watching({layer: self.modules[layer]}, see):
            y = self.run(tensors, batch, hidden)
        return x, y

    def _widened(self, tensor: Tensor, copy: bool = False) -> Tensor:
        return tensor.detach().to(
            self.device, torch.float32 if tensor.is_floating_point() else None, copy=copy
        )


class Chain(NamedTuple):
    """Blocks of which each takes the one before's output, and nothing else that depends on it."""

    inputs: list[Tensor]  # Of the first, for each batch.
    blocks: list[Block]


def _same(first: Call, second: Call) -> bool:
    ours, theirs = tree_leaves(first), tree_leaves(second)
    return len(ours) == len(theirs) and all(
        isinstance(b, Tensor) and torch.equal(a, b)
        if isinstance(a, Tensor)
        else isinstance(a, int | float | str | None) and a == b
        for a, b in zip(ours, theirs, strict=True)
    )


@contextmanager
def _passing_through(blocks: Sequence[nn.Module], outputs: Sequence[Any]) -> Iterator[None]:
    own = [vars(block).get("forward") for block in blocks]
    for block, like in zip(blocks, outputs, strict=True):
        rest = (None,) * (len(like) - 1) if isinstance(like, tuple | list) else None
        vars(block)["forward"] = lambda x, *_, rest=rest, **__: x if rest is None else (x, *rest)
    try:
        yield
    finally:
        for block, forward in zip(blocks, own, strict=True):
            del vars(block)["forward"]
            vars(block).update({} if forward is None else {"forward": forward})


def as_chain(model: nn.Module, name: str, samples: list[Call], device: torch.device | None) -> Chain | None:
    """The members of a list of modules, if a real pass on the first sample shows them to be a chain.

    The other samples' arguments come from passes in which every block hands its input on.
    """
    blocks = {f"{name}.{key}".lstrip("."): block for key, block in model.get_submodule(name).named_children()}
    names = list(blocks)

    def calls_of(sample: Call, whole: bool) -> list[Call] | None:
        seen: list[tuple[str, Call]] = []

        def see(block: str, call: Call) -> None:
            seen.append((block, call))
            if not whole and block == names[-1]:
                raise Enough

        with watching(blocks, see):
            model(*sample.args, **sample.kwargs)
        in_turn = [block for block, call in seen if call.args and isinstance(call.args[0], Tensor)] == names
        return [call for _, call in seen] if in_turn and len(seen) == len(names) else None

    def rest_of(call: Call) -> Call:
        return Call(call.args[1:], call.kwargs)

    outputs: list[Any] = []
    with ExitStack() as hooks:
        for block in blocks.values():
            hooks.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output)))
        real = calls_of(samples[0], True)
    if not real or any(call.args[0] is not hidden_of(y) for call, y in zip(real[1:], outputs, strict=False)):
        return None
    if not isinstance(hidden_of(outputs[-1]), Tensor):
        return None
    recorded: list[list[Call]] = []
    # The model may stumble over the None that stands in for a block's other outputs.
    with _passing_through(list(blocks.values()), outputs), suppress(TypeError, AttributeError):
        while len(recorded) < len(samples) and (calls := calls_of(samples[len(recorded)], False)):
            recorded.append(calls)
    if len(recorded) < len(samples) or not all(map(_same, map(rest_of, real), map(rest_of, recorded[0]))):
        return None
    return Chain(
        [calls[0].args[0] for calls in recorded],
        [
            Block(key, block, [rest_of(calls[i]) for calls in recorded], device or real[i].args[0].device)
            for i, (key, block) in enumerate(blocks.items())
        ],
    )
