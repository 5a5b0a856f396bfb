"""Races this checkout against an earlier release, each in a process of its own.

The release is taken from the repository's history, and built once in `build/`.
"""

import ast
import importlib
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE, COMMIT = "0.2.0", "29ee60d"


def _built():
    folder = ROOT / "build" / COMMIT
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        parts = "gen_plugins", "entrypoints", "setup.py", "pyproject.toml", "README.md"
        files = subprocess.check_output(["git", "archive", COMMIT, *parts], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
        build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True, capture_output=True)
        (folder / "built").touch()
    return folder


def race_with_release(module, cases, rounds=7):
    """`{case: (the release's figures, ours)}`: of each figure, the least over the rounds.

    `module.prepare()` runs once in each process, and returns a function. That is given a case, and
    returns a tuple of figures and something that both processes must agree on. They take turns.
    """
    with ExitStack() as stack:
        sides = [stack.enter_context(_process(module, folder)) for folder in (_built(), ROOT)]
        best = {}
        for case in cases:
            replies = [[_ask(side, case) for side in sides] for _ in range(rounds)]
            assert len({answer for both in replies for _, answer in both}) == 1, case
            by_side = zip(*([figures for figures, _ in both] for both in replies), strict=True)
            best[case] = [list(map(min, zip(*own, strict=True))) for own in by_side]
        return best


def _process(module, folder):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}
    command = [sys.executable, "-P", "-m", "benchmarks.released", module]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes)


def _ask(process, case):
    print(repr(case), file=process.stdin, flush=True)
    return ast.literal_eval(process.stdout.readline())


if __name__ == "__main__":
    measure = importlib.import_module(sys.argv[1]).prepare()
    for line in sys.stdin:
        print(repr(measure(ast.literal_eval(line))), flush=True)
