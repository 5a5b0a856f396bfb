"""Runs the project's examples as a user would."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_example(name, *arguments):
    return subprocess.check_output(
        [sys.executable, ROOT / "examples" / name, *arguments], text=True
    )
