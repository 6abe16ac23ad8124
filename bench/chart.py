"""chart.py SAMPLES.json CHART.svg draws what speed.py measured."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"ckptd": "#1f6feb", "limit": "#d0d7de"}


def main(samples_file: str, chart_file: str) -> None:
    measured = json.loads(Path(samples_file).read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ckptd", "font.size": 9}
    titles = [f"{store} {way}" for way in ("save", "restore") for store in ("disk", "tmpfs")]
    shown = {
        name: values
        for name, values in measured["samples"].items()
        if name.partition(":")[0] in titles and not name.endswith("compression off")
    }
    figure, panels = plt.subplots(2, 2, figsize=(9, 1.4 + len(shown) / 7), layout="constrained")
    for title, panel in zip(titles, panels.flat, strict=True):
        rates = {
            name.partition(": ")[2]: statistics.median(values)
            for name, values in shown.items()
            if name.startswith(f"{title}:")
        }
        names = sorted(rates, key=rates.__getitem__)
        colours = [COLOURS.get(name.partition(",")[0], "#8c959f") for name in names]
        bars = panel.barh(names, [rates[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.set(title=title, xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"GB/s of bf16 weights between GPU memory and durable files, {measured['gpu']}")
    figure.savefig(chart_file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
