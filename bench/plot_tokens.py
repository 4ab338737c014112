"""Plots time against tokens from `nybble bench --json`. Needs `pip install matplotlib`.

python bench/plot_tokens.py RESULTS.json PLOT.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

SUBJECTS = {
    "cublas_bf16": ("cuBLASLt BF16", "k--"),
    "cublas_fp8": ("cuBLASLt FP8, product alone", "k:"),
    "nvfp4": ("nybble NVFP4", "C0"),
    "mxfp4:fp8": ("nybble MXFP4 x FP8, quantising included", "C1"),
}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    pyplot.rcParams["svg.fonttype"] = "none"
    layers = report["layers"]
    size = 4 * len(layers), 3.8
    figure, panels = pyplot.subplots(1, len(layers), figsize=size, layout="constrained", squeeze=False)
    for panel, layer in zip(panels.flat, layers, strict=True):
        for subject, (label, style) in SUBJECTS.items():
            results = [r for r in report["results"] if (r["layer"], r["subject"]) == (layer, subject)]
            panel.loglog([r["tokens"] for r in results], [r["sum_us"] for r in results], style, label=label)
        panel.set(title=f"{layer} layer, {report['device']}", xlabel="tokens", ylabel="microseconds")
        panel.grid(alpha=0.2)
    panels[0, 0].legend(fontsize="small")
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
