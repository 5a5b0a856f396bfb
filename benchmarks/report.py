"""Runs every benchmark, each in a process of its own, and rewrites docs/performance.md.

With names, as in `python -m benchmarks.report trie`, it reruns those and keeps the rest.
"""

import importlib
import json
import multiprocessing
import os
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks.timing import Table, Target, show

NAMES = (
    "long_prompts",
    "search",
    "scores",
    "vllm_search",
    "masks",
    "vllm_trie",
    "trie",
    "rules",
    "patterns",
    "catalogs",
    "text_core",
    "text_engines",
)
ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
SAVED = ROOT / "build/benchmarks"
MARK = "<!-- `make bench` writes everything below. -->"


def measure(name):
    tables = list(importlib.import_module(f"benchmarks.{name}").run())
    show(tables)
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{name}.json").write_text(json.dumps(list(map(asdict, tables))))


def saved(name):
    for table in json.loads((SAVED / f"{name}.json").read_text()):
        yield Table(**table | {"targets": [Target(**target) for target in table["targets"]]})


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("torch", "transformers", "vllm", "tokenizers", "xgrammar", "llguidance")
    return (
        f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, one thread in use, no "
        f"GPU. Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in packages)
        + "."
    )


def summary(targets):
    def figure(value, unit):
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return number + (unit if unit in "×%" else f" {unit.strip()}")

    rows = [
        [
            target.name,
            ("at most " if target.at_most else "at least ") + figure(target.limit, target.unit),
            figure(target.measured, target.unit),
            "yes" if target.margin >= 1 else "**no**",
        ]
        for target in targets
    ]
    return Table("Targets", machine(), ["", "Target", "Measured", "Met"], rows)


def draw(targets):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.22 * len(targets) + 0.8), layout="constrained")
    margins = [target.margin for target in targets]
    colours = ["#2a7f62" if margin >= 1 else "#c0392b" for margin in margins]
    axes.barh([t.name for t in targets], [m - 1 for m in margins], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Margin over the target (1 = just met)")
    ticks = [0.5, 1, 2, 4, 8]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(CHART, metadata={"Date": None})


def main(names):
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    for name in NAMES:
        if not names or name in names or not (SAVED / f"{name}.json").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(measure, name).result()
    tables = [table for name in NAMES for table in saved(name)]
    targets = [target for table in tables for target in table.targets]
    draw(targets)
    parts = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## Figures",
        f"![Each figure against its target]({CHART.name})",
        *(table.markdown().strip() for table in (summary(targets), *tables)),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
