"""Timing and reporting that every benchmark shares."""

import gc
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path


def race(contenders, *, rounds=7, calls=1, warm=False):
    """Best seconds per call for each of `{name: function}`.

    Contenders take turns within each round, so a slow spell of the machine hits them all.
    With `warm`, a turn begins with an untimed call, since the turn before has emptied the caches.
    """
    best = dict.fromkeys(contenders, float("inf"))
    gc.collect()
    for _ in range(rounds):
        for name, function in contenders.items():
            if warm:
                function()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def peak_memory(prepare, *arguments):
    """In a fresh process: by how many bytes the function that `prepare` returns raises the peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak, prepare, arguments).result()


def _peak(prepare, arguments):
    function, before = prepare(*arguments), resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of the preparation.
    function()
    return resident("VmHWM") - before


def resident(field):
    """Bytes of memory. `getrusage` would count a parent's from before the `exec`."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def duration(seconds):
    """Three significant digits, in the unit that suits."""
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


@dataclass
class Target:
    """A measured figure beside its limit: a floor, or with `at_most` a ceiling."""

    name: str
    measured: float
    limit: float
    at_most: bool = False
    unit: str = "×"

    @property
    def margin(self):
        """At least 1 when the target is met."""
        if self.at_most and not self.measured:
            return float("inf")
        return self.limit / self.measured if self.at_most else self.measured / self.limit

    @property
    def cells(self):
        """Its name, its limit and its figure."""
        limit, measured = (
            (f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
            + (self.unit if self.unit in "×%" else f" {self.unit.strip()}")
            for value in (self.limit, self.measured)
        )
        limit = f"at {'most' if self.at_most else 'least'} {limit}"
        return [self.name, limit, measured if self.margin >= 1 else f"**{measured}**"]


@dataclass
class Table:
    """What a benchmark's `run()` yields."""

    title: str
    method: str
    header: list
    rows: list = field(default_factory=list)
    targets: list = field(default_factory=list)

    def markdown(self):
        return f"### {self.title}\n\n{self.method}\n\n{grid(self.header, self.rows)}\n"


def grid(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def show(tables):
    """Print a benchmark's tables and targets."""
    for table in tables:
        print(table.markdown())
        for target in table.targets:
            verdict = "met" if target.margin >= 1 else "MISSED"
            print(f"{verdict}: {target.name}: {target.measured:.3g}, limit {target.limit:g}")
        print(flush=True)
