"""Plots time against tokens from `nybble bench --json`. Needs `pip install matplotlib`.

python bench/plot_tokens.py RESULTS.json PLOT.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

SUBJECTS = {"cublas_bf16": "cuBLASLt BF16", "mxfp8": "nybble MXFP8", "nvfp4": "nybble NVFP4"}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(report["layers"]), figsize=(10, 3.6), layout="constrained", squeeze=False
    )
    for panel, layer in zip(panels[0], report["layers"], strict=True):
        for subject, label in SUBJECTS.items():
            results = [r for r in report["results"] if (r["layer"], r["subject"]) == (layer, subject)]
            panel.loglog([r["tokens"] for r in results], [r["sum_us"] for r in results], label=label)
        panel.set(title=f"{layer} layer, {report['device']}", xlabel="tokens", ylabel="microseconds")
        panel.grid(which="both", alpha=0.2)
        panel.legend()
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
