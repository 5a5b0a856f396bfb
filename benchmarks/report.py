"""Runs every benchmark, each in a process of its own, and rewrites the figures in docs/.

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
from itertools import chain
from pathlib import Path

from benchmarks.timing import Table, Target, grid, show

SECTIONS = {
    "Search and scores": (
        "recall",
        "short_prompts",
        "long_prompts",
        "search",
        "families",
        "scores",
    ),
    "In vLLM": ("vllm_search", "vllm_scores", "stalls"),
    "Kernels and patterns": ("stages", "masks", "patterns"),
    "Building": ("trie", "catalogs"),
    "Text": ("text_core", "text_engines"),
}
# The targets that open the page, by the start of their names.
HEADLINES = (
    "Short prompts, Llama, 10 beams, against",
    "Long prompt, against",
    "77 labels",
    "Launches and",
    "An `enum`",
    "Mask (bfloat16)",
    "73M IDs: peak",
    "Step against tokenizers 0.23, English",
)
ROOT = Path(__file__).parents[1]
PAGE, TABLES = ROOT / "docs/performance.md", ROOT / "docs/benchmarks.md"
SAVED = ROOT / "build/benchmarks"
MARK = "<!-- `make bench` writes everything above. -->"


def measure(name):
    if name == "stages":
        os.environ["TRITON_INTERPRET"] = "1"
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


def opening(tables):
    """The headline targets, and all that are missed, each with a link to its method."""
    rows = {True: [], False: []}
    for table in tables:
        anchor = re.sub(r"[^\w -]", "", table.title).lower().replace(" ", "-")
        for target in table.targets:
            name, *figures = target.cells
            if target.margin < 1 or name.startswith(HEADLINES):
                rows[target.margin >= 1].append([f"[{name}]({TABLES.name}#{anchor})", *figures])
    count = sum(len(table.targets) for table in tables)
    parts = [
        "# Performance",
        f"Each figure is a ratio to a rival in the same run, on one thread of a CPU. **Nothing has "
        f"been timed on a GPU.** Of {count} targets, {count - len(rows[False])} are met. "
        f"[Benchmarks]({TABLES.name}) has every table.",
        grid(["Headlines", "Target", "Measured"], rows[True]),
    ]
    if rows[False]:
        parts.append(grid(["[Missed](#where-we-lose)", "Target", "Measured"], rows[False]))
    return parts


def with_targets(table):
    listed = "; ".join(
        "{}: {} ({})".format(*(t.cells[n] for n in (0, 2, 1))) for t in table.targets
    )
    return (table.markdown() + (f"\nTargets. {listed}." if listed else "")).strip()


def main(names):
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    for name in chain(*SECTIONS.values()):
        if not names or name in names or not (SAVED / f"{name}.json").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(measure, name).result()
    sections = {title: list(chain(*map(saved, own))) for title, own in SECTIONS.items()}
    parts = [*opening(list(chain(*sections.values()))), MARK + PAGE.read_text().partition(MARK)[2]]
    PAGE.write_text("\n\n".join(parts))
    parts = [
        "# Benchmarks",
        f"`make bench` writes this page. [Performance]({PAGE.name}) has the headlines and the "
        "method. A figure in bold misses its target.",
        machine(),
    ]
    for title, tables in sections.items():
        parts += [f"## {title}", *map(with_targets, tables)]
    TABLES.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
