"""`nybble bench` and Humming in one run, on the same card. Needs `pip install humming-kernels`."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from timing import cold_copies, graph_microseconds, print_table

# Timed apart, since many tokens lower the GPU's clock for a while.
SIZES = {"decode": [1, 2, 4, 8, 9, 12, 16], "batch": [32, 64, 128, 256], "prefill": [1024, 4096]}
HUMMING_FORMATS = {
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
}
FP8_PAIRS = ["nvfp4:w8a8", "mxfp4:fp8", "fp8:fp8", "mxfp8:mxfp8", "fp8_block:fp8_block"]
FP8_PRODUCT = "mxfp4:fp8:product"  # On an input that is already quantised.


class Humming:
    """One projection, with Humming's own tuning. It is timed with and without PDL, and the faster counts."""

    def __init__(self, subject: str, rows: int, cols: int, sizes: list[int]) -> None:
        weight = torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16)
        weights = dict(HUMMING_FORMATS[subject.split(":")[0]])
        inputs = {"dtype": "float8e4m3"} if subject == FP8_PRODUCT else None
        layer = HummingLayer(rows, cols, weights, inputs, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(weight)
        layer.transform()
        self.copies = cold_copies(layer)
        self.x = torch.randn(max(sizes), cols, device="cuda", dtype=torch.bfloat16)
        self.expected = (self.x @ weight.T).float()
        self.scales = None
        if inputs:
            self.scales = self.x.float().abs().amax(1, keepdim=True) / 448
            self.x = (self.x / self.scales).to(torch.float8_e4m3fn)
        # It compiles every range that it is given, and wants no gap between them.
        tuned = get_heuristics_config(layer.humming_config)
        configs = [next(config for low, high, config in tuned if low < tokens <= high) for tokens in sizes]
        self.sizes, ranges = sizes, list(zip([0, *sizes], sizes, configs, strict=False))
        self.tunings = {
            pdl: json.dumps([[low, high, config | {"use_pdl": pdl}] for low, high, config in ranges])
            for pdl in (False, True)
        }

    def __call__(self, call: int, tokens: int, pdl: bool) -> Any:
        layer, scales = (
            self.copies[call % len(self.copies)],
            None if self.scales is None else self.scales[:tokens],
        )
        return layer(self.x[:tokens], input_scale=scales, tuning_config=self.tunings[pdl])

    def compile_and_check(self, pdl: bool) -> None:
        for tokens in self.sizes:
            expected = self.expected[:tokens]
            error = (self(0, tokens, pdl) - expected).norm() / expected.norm()
            if not error < 0.2:
                raise RuntimeError(f"Humming is {error:.2f} off the unquantised product")


def time_calls(projections: list[Humming], tokens: int, calls: int) -> float:
    def run(pdl: bool) -> float:
        return graph_microseconds(
            lambda: [one(call, tokens, pdl) for call in range(calls) for one in projections]
        )

    return min(run(False), run(True)) / calls


def humming_results(layer: str, shapes: list[list[int]], sizes: list[int]) -> list[dict[str, Any]]:
    subjects = [*HUMMING_FORMATS, FP8_PRODUCT] if sizes != SIZES["decode"] else list(HUMMING_FORMATS)
    formats = {
        subject: [Humming(subject, rows, cols, sizes) for rows, cols in shapes] for subject in subjects
    }
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(one.compile_and_check, pdl)
            for four in formats.values()
            for one in four
            for pdl in (False, True)
        ]
    for job in jobs:
        job.result()
    results = []
    for format, four in formats.items():
        for tokens in sizes:
            alone = [time_calls([one], tokens, max(16, len(one.copies))) for one in four]
            times = {"alone_us": alone, "sum_us": sum(alone), "chain_us": time_calls(four, tokens, 12)}
            results.append({"layer": layer, "subject": f"humming_{format}", "tokens": tokens} | times)
    return results


def print_layer(layer: str, results: list[dict[str, Any]], sizes: list[int]) -> None:
    table = {(result["subject"], result["tokens"]): result for result in results if result["layer"] == layer}
    rows = []
    for subject in dict.fromkeys(subject for subject, _ in table):
        cells = [table.get((subject, tokens)) or table[subject, 0] for tokens in sizes]
        rows.append([subject, *(f"{cell['sum_us']:.1f} / {cell['chain_us']:.1f}" for cell in cells)])
    print_table([f"{layer}, alone / chain, M =", *map(str, sizes)], rows)

    def ratio(slower: tuple[str, int], faster: tuple[str, int]) -> str:
        return f"{table[slower]['sum_us'] / table[faster]['sum_us']:.3f}"

    for format in HUMMING_FORMATS:
        for peer in ("cublas_bf16", f"humming_{format}"):
            print(f"{format}: speed over {peer}:", *(ratio((peer, m), (format, m)) for m in sizes))
        leads = [
            theirs / ours
            for tokens in sizes
            for theirs, ours in zip(
                table[f"humming_{format}", tokens]["alone_us"], table[format, tokens]["alone_us"], strict=True
            )
        ]
        print(f"{format}: speed over Humming, by shape and M: {min(leads):.3f} to {max(leads):.3f}")
        if 1 in sizes and (f"floor_{format}", 0) in table:
            print(
                f"{format}: time over the read floor at M = 1: {ratio((format, 1), (f'floor_{format}', 0))}"
            )
    for format in ("fp8", "fp8_block", "mxfp8"):
        if ("cublas_fp8", 1) in table:
            print(f"{format}: speed over cuBLAS FP8 at M = 1: {ratio(('cublas_fp8', 1), (format, 1))}")
    if (FP8_PRODUCT, sizes[0]) in table:
        races = [(pair, "cublas_bf16") for pair in FP8_PAIRS] + [
            (f"{pair}:product", "cublas_fp8") for pair in FP8_PAIRS
        ]
        for ours, peer in [*races, (FP8_PRODUCT, f"humming_{FP8_PRODUCT}")]:
            print(f"{ours}: speed over {peer}:", *(ratio((peer, m), (ours, m)) for m in sizes))
    print(flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    output, reports = arguments.json, []
    command = [sys.executable, "-m", "nybble", "bench", "--json", "--device", "cuda"]
    for sizes in (SIZES[name] for name in arguments.sizes):
        formats = [
            "nvfp4",
            "mxfp4",
            "mxfp8",
            "fp8",
            "fp8_block",
            *(FP8_PAIRS if sizes != SIZES["decode"] else []),
        ]
        options = ["--formats", ",".join(formats), "--tokens", ",".join(map(str, sizes))]
        reports.append(report := json.loads(subprocess.check_output([*command, *options])))
        print(f"{report['device']}, humming-kernels {version('humming-kernels')}; microseconds\n")
        for layer, shapes in report["layers"].items():
            report["results"] += humming_results(layer, shapes, sizes)
            print_layer(layer, report["results"], sizes)
        if output:
            output.write_text(json.dumps(reports, indent=1))


if __name__ == "__main__":
    main()
