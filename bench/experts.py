"""The whole experts operation on a GPU, beside the same layer on Humming and on PyTorch's grouped product."""

import argparse
import copy
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import nybble
import torch
import triton
import triton.language as tl
from timing import graph_microseconds, print_table
from torch import Tensor


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    format: str
    gating: nybble.Gating = nybble.Gating()
    bias: bool = False

    @property
    def expert_bytes(self) -> float:
        return 3 * self.hidden * self.inner * (0.5 + 1 / (16 if self.format == "nvfp4" else 32))


MODELS = {
    "Naive": Model(256, 8, 4096, 2048, "nvfp4"),
    "gpt-oss": Model(128, 4, 2880, 2880, "mxfp4", nybble.Gating("silu", 1.702, 7, 1), bias=True),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, "mxfp4", nybble.Gating("silu", 1.702, 7, 1), bias=True),
    "Qwen3-30B-A3B": Model(128, 8, 2048, 768, "nvfp4"),
}
# With 128 experts and 8 choices, the favourite gets 6 times the mean load when uneven, and 14 when lopsided.
SKEWS = {"even": 0.0, "uneven": 0.6, "lopsided": 1.5}
COPIES = 3  # Of a layer. With new ids for each call, an expert comes round again long after it has left L2.
Call = Callable[[int], Tensor]


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


def batches(model: Model, tokens: int, skew: float) -> list[Batch]:
    """Tokens choose at random. An expert's popularity varies by `skew`, and a token's liking by 1."""

    def batch() -> Batch:
        scores, ids = (torch.randn(tokens, model.experts) + skew * torch.randn(model.experts)).topk(
            model.top_k
        )
        return Batch(torch.randn(tokens, model.hidden), ids, scores.softmax(-1))

    return [batch() for _ in range(24 if tokens <= 8 else 6 if tokens <= 256 else 3)]


class Dense(NamedTuple):
    gate_up: Tensor
    down: Tensor
    biases: list[Tensor] | None

    @classmethod
    def random(cls, model: Model) -> "Dense":
        experts, _, hidden, inner = model[:4]
        biases = [torch.randn(experts, rows) / 4 for rows in (2 * inner, hidden)] if model.bias else None
        return cls(
            torch.randn(experts, 2 * inner, hidden).mul_(hidden**-0.5),
            torch.randn(experts, hidden, inner).mul_(inner**-0.5),
            biases,
        )

    def packed(self, model: Model) -> list[nybble.Experts]:
        biases = None if self.biases is None else [*self.biases[0].chunk(2, 1), self.biases[1]]
        gate, up = self.gate_up.chunk(2, 1)
        layer = nybble.Experts.from_weights(
            gate, up, self.down, biases, format=model.format, gating=model.gating
        )
        return [layer, *(copy.deepcopy(layer) for _ in range(COPIES - 1))]


@triton.jit  # type: ignore[untyped-decorator]
def _mix(outputs, places, weights, y, hidden: tl.constexpr, top_k: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    token, cols = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros([1024], tl.float32)
    for choice in tl.static_range(top_k):
        pair = token * top_k + choice
        row = pair if places is None else tl.load(places + pair)
        total += tl.load(outputs + row * hidden + cols, cols < hidden).to(tl.float32) * tl.load(
            weights + pair
        )
    tl.store(y + token * hidden + cols, total, cols < hidden)


def mixed(outputs: Tensor, batch: Batch, places: Tensor | None = None) -> Tensor:
    y = torch.empty_like(batch.x)
    _mix[len(y), triton.cdiv(y.shape[1], 1024)](
        outputs, places, batch.weights, y, y.shape[1], batch.ids.shape[1]
    )
    return y


def gated(model: Model, gate_up: Tensor, pdl: bool) -> Tensor:
    """By Humming's fused kernel, for both peers."""
    from humming import ops

    _, alpha, limit, shift = model.gating
    g, u = (
        ("a", "b")
        if shift == 0
        else (f"fminf(a, {limit:.1f}f)", f"(fminf(fmaxf(b, -{limit:.1f}f), {limit:.1f}f) + {shift:.1f}f)")
    )
    code = f"__fdividef({g}, 1.0f + __expf(-{alpha:.3f}f * {g})) * {u}"
    result: Tensor = ops.process_input(
        gate_up, activation_type="binary_split", activation_impl=code, use_pdl=pdl
    )[0]
    return result


class Humming:
    """Its indexed products, with its own tuning. Sorting is done beforehand, and costs it nothing."""

    def __init__(self, model: Model, dense: Dense) -> None:
        from gpu_peers import HUMMING_FORMATS
        from humming.layer import HummingLayer

        layers = []
        for index, weight in enumerate(dense[:2]):
            experts, rows, cols = weight.shape
            with torch.device("cpu"):
                layer = HummingLayer(
                    rows,
                    cols,
                    dict(HUMMING_FORMATS[model.format]),
                    None,
                    256,
                    128,
                    experts,
                    model.bias,
                    torch.bfloat16,
                ).cuda()
            layer.load_from_unquantized(weight)
            if dense.biases is not None:
                layer.bias.copy_(dense.biases[index])
            layer.transform()
            layers.append(layer)
        self.model, self.copies = model, [layers, *(copy.deepcopy(layers) for _ in range(COPIES - 1))]

    def _sorted(self, ids: Tensor, block: int) -> dict[str, Tensor]:
        from humming.testing.data import generate_moe_tensors

        tables = generate_moe_tensors(ids, self.model.experts, "indexed", block)[2:]
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

    def call(self, given: list[Batch], pdl: bool) -> Call:
        from humming.tune import get_heuristics_config

        pairs, options = given[0].ids.numel(), []
        for layer, top_k in zip(self.copies[0], (self.model.top_k, 1), strict=True):
            config = get_heuristics_config(layer.humming_config, pairs, gemm_type="indexed") | {
                "use_pdl": pdl
            }
            common = {
                "top_k": top_k,
                "compute_config": '{"gemm_type": "indexed"}',
                "tuning_config": json.dumps(config),
            }
            options.append([common | self._sorted(batch.ids, config["block_shape"][0]) for batch in given])

        def run(index: int) -> Tensor:
            gate_up, down = self.copies[index % COPIES]
            inner = gated(self.model, gate_up(given[index].x, **options[0][index]), pdl)
            return mixed(down(inner, **options[1][index]), given[index])

        return run


def grouped_call(model: Model, dense: Dense, given: list[Batch]) -> Call:
    """Without biases, and with the sorting done beforehand."""
    orders = [batch.ids.flatten().argsort() for batch in given]
    ends = [batch.ids.flatten().bincount(minlength=model.experts).cumsum(0).int() for batch in given]
    tokens, places = [order // model.top_k for order in orders], [order.argsort() for order in orders]

    def run(index: int) -> Tensor:
        gate_up = torch._grouped_mm(given[index].x[tokens[index]], dense.gate_up.mT, ends[index])
        outputs = torch._grouped_mm(gated(model, gate_up, False), dense.down.mT, ends[index])
        return mixed(outputs, given[index], places[index])

    return run


def own_call(layers: list[nybble.Experts], given: list[Batch]) -> Call:
    return lambda index: layers[index % COPIES](*given[index])


def microseconds(call: Call, calls: int) -> float:
    call(0)
    return graph_microseconds(lambda: [call(index) for index in range(calls)]) / calls


def check(peer: Call, ours: Call) -> None:
    """Each rounds the weights in its own way, if at all."""
    with torch.inference_mode():
        found, expected = peer(0).float(), ours(0).float()
    if not (error := (found - expected).norm() / expected.norm()) < 0.3:
        raise RuntimeError(f"a peer is {error:.2f} off our result")


def measure(name: str, sizes: list[int], routing: str, with_peers: bool) -> None:
    model = MODELS[name]
    dense = Dense.random(model)
    layers, given = dense.packed(model), {tokens: batches(model, tokens, SKEWS[routing]) for tokens in sizes}
    calls: dict[str, dict[int, list[Call]]] = {"nybble": {t: [own_call(layers, given[t])] for t in sizes}}
    if with_peers:
        humming = Humming(model, dense)
        calls["Humming"] = {t: [humming.call(given[t], pdl) for pdl in (False, True)] for t in sizes}
        with ThreadPoolExecutor() as pool:  # It compiles on first use.
            jobs = [pool.submit(check, c, calls["nybble"][t][0]) for t in sizes for c in calls["Humming"][t]]
        for job in jobs:
            job.result()
        calls["PyTorch BF16"] = {t: [grouped_call(model, dense, given[t])] for t in sizes}
        if not model.bias:
            check(calls["PyTorch BF16"][sizes[-1]][0], calls["nybble"][sizes[-1]][0])
    for mode in "w8a8", "fp8", model.format:
        rounded = [copy.copy(layer) for layer in layers]
        for layer in rounded:
            layer.set_input_mode(layer.input_mode._replace(mode=mode))
        calls[f"nybble, `{rounded[0].activations}`"] = {t: [own_call(rounded, given[t])] for t in sizes}

    def fastest(tokens: int, variants: list[Call]) -> float:
        return min(map(partial(microseconds, calls=len(given[tokens])), variants))

    fastest(sizes[0], calls["nybble"][sizes[0]])  # The GPU has been idle.
    times: dict[str, Any] = {subject: {} for subject in calls}
    for tokens in sizes:
        for subject, of_size in calls.items():
            times[subject][tokens] = fastest(tokens, of_size[tokens])
    ours = times["nybble"]
    touched = {
        t: sum(len(b.ids.unique()) for b in given[t]) / len(given[t]) * model.expert_bytes for t in sizes
    }
    rows = [[subject, *(f"{of_size[t]:.1f}" for t in sizes)] for subject, of_size in times.items()]
    rows.append(["nybble, TB/s", *(f"{touched[t] / ours[t] / 1e6:.2f}" for t in sizes)])
    for peer in ("Humming", "PyTorch BF16") if with_peers else ():
        rows.append([f"Speed over {peer}", *(f"{times[peer][t] / ours[t]:.2f}" for t in sizes)])
    print_table([f"{name}, {model.format}, {routing}; tokens", *map(str, sizes)], rows)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--routing", nargs="+", choices=SKEWS, default=["even", "uneven"])
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    arguments = parser.parse_args()
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; microseconds\n")
    for name in arguments.models:
        for routing in arguments.routing:
            measure(name, arguments.tokens, routing, not arguments.alone)


if __name__ == "__main__":
    main()
