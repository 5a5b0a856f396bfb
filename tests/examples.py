"""Runs the project's examples as a user would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_example(name, *arguments, env=None):
    return subprocess.check_output(
        [sys.executable, ROOT / "examples" / name, *arguments], text=True, env=env
    )


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def promised(text):
    """What the comments say is printed."""
    return re.findall(r"^ *print\(.*\)  # (.*)$", text, re.MULTILINE)


def run_commands(commands, folder):
    """Returns the arguments of any `vllm serve`, which the rig starts, with settings for a CPU."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "vllm() { echo; echo vllm $@; }\n" + commands
    output = subprocess.check_output(
        ["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, text=True
    )
    return shlex.split(output.partition("\nvllm serve ")[2])
