"""Draws docs/headlines.svg from the tables of docs/performance.md and docs/accuracy.md."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"

# A title, a page, the first cell of a table's head and a column; then a label for each row that is drawn.
PANELS = [
    (
        ("Microseconds for a 4B decoder layer\nH100, one token", "performance", "4B, M =", 1),
        {
            "**nybble NVFP4**": "nybble NVFP4",
            "Humming NVFP4": "Humming NVFP4",
            "cuBLASLt BF16": "cuBLASLt BF16",
        },
    ),
    (
        ("KL divergence from the original\nSmolLM2-135M in NVFP4", "accuracy", "KL on equal data", 1),
        {
            "`calibrated`": "nybble, calibrated",
            "AutoRound": "AutoRound",
            "llm-compressor": "llm-compressor",
        },
    ),
    (
        ("Tokens/s on two CPU cores\nSmolLM2-135M in NVFP4", "performance", "Tokens/s on", 3),
        {
            "**NVFP4: nybble, `int8`**": "nybble, int8",
            "**NVFP4: nybble, exact**": "nybble, exact",
            "NVFP4: llama.cpp": "llama.cpp",
        },
    ),
]


def figure_in(page: str, head: str, column: int, row: str) -> float:
    text = (DOCS / f"{page}.md").read_text()
    table = text[text.index(f"\n| {head}") :].partition("\n\n")[0]
    return float(table[table.index(f"\n| {row} |") :].split("|")[1 + column].split()[0])


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nybble", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(10, 1.8), layout="constrained")
    for panel, ((title, page, head, column), rows) in zip(panels, PANELS, strict=True):
        labels, values = list(rows.values()), [figure_in(page, head, column, row) for row in rows]
        colours = ["C0" if label.startswith("nybble") else "0.7" for label in labels]
        panel.bar_label(panel.barh(labels, values, color=colours), fmt="%.3g", padding=3)
        panel.set(title=title, xticks=[], xlim=(0, 1.25 * max(values)), frame_on=False)
        panel.tick_params(length=0)
        panel.invert_yaxis()
    figure.savefig(DOCS / "headlines.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
