"""Showing which layers a model's error comes from."""

import re
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from nybble._core import Error, check_is_no_checkpoint_file, printable
from nybble._measure.blame import LayerBlame

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_BAR, _WORST = 40, 8


def _role(layer: LayerBlame) -> str:
    return printable(_INDEX.sub("*", layer.name))


def _block(layer: LayerBlame) -> str:
    """Its name up to the first index, or all of it."""
    index = _INDEX.search(layer.name)
    return printable(layer.name[: index.end()] if index else layer.name)


def _summed(layers: list[LayerBlame], key: Callable[[LayerBlame], str]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for layer in layers:
        sums[key(layer)] += layer.kl
    return sums


def print_layers(layers: list[LayerBlame]) -> None:
    total = sum(layer.kl for layer in layers)
    if total == 0:
        return
    print(f"\nThe {len(layers)} packed layers' estimates add up to {total:.4g}.")
    worst = sorted(layers, key=lambda layer: -layer.kl)[:_WORST]
    for title, sums in (
        ("By role", _summed(layers, _role)),
        ("By block", _summed(layers, _block)),
        ("The worst layers", {printable(layer.name): layer.kl for layer in worst}),
    ):
        print(f"\n{title}")
        width, largest = max(map(len, sums)), max(sums.values())
        for name, kl in sums.items():
            print(f"  {name:{width}}  {kl / total:6.1%}  {'#' * round(_BAR * kl / largest)}".rstrip())


def check_can_plot(path: str) -> None:
    if find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib: `pip install matplotlib`")
    if Path(path).suffix not in (".svg", ".png", ".pdf") or not Path(path).parent.is_dir():
        raise Error(f"{path}: expected a name that ends in .svg, .png or .pdf, in a folder that exists")
    check_is_no_checkpoint_file(path)


def plot(layers: list[LayerBlame], path: str) -> None:
    """A bar for each block, stacked by role."""
    from matplotlib.figure import Figure

    if not layers:
        raise Error(f"{path}: expected packed layers to plot, found none")
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes, heights = figure.subplots(), dict.fromkeys(map(_block, layers), 0.0)
    for role in dict.fromkeys(map(_role, layers)):
        sums = _summed([layer for layer in layers if _role(layer) == role], _block)
        bars = [sums.get(block, 0.0) for block in heights]
        axes.bar(range(len(bars)), bars, bottom=list(heights.values()), label=role.rpartition("*.")[2])
        heights = {block: height + bar for (block, height), bar in zip(heights.items(), bars, strict=True)}
    axes.set_xticks(range(len(heights)), [block.rpartition(".")[2] for block in heights], fontsize="small")
    axes.set(xlabel="block", ylabel="estimated KL divergence, nats a token")
    for label in (*figure.legend(loc="outside right upper").get_texts(), *axes.get_xticklabels()):
        label.set_parse_math(False)  # A name may have dollar signs.
    figure.savefig(path)
