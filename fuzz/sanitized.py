"""Builds a copy of the core under AddressSanitizer and UBSan, and runs every harness on it.

Usage: python -m fuzz.sanitized SECONDS_EACH. It needs GCC on Linux.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.run import HARNESSES

ROOT = Path(__file__).parent.parent
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g -fno-wrapv"
# The tests that push the most odd shapes through the loops that no file reaches.
TESTS = ["tests/trie/test_trie.py", "tests/trie/test_build.py", "tests/kernels/test_masks.py"]


def main(seconds):
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # The second lets C++ exceptions through.
    ]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "build", "dist"))

        def python(*arguments, **variables):
            env = os.environ | variables
            subprocess.run([sys.executable, *arguments], cwd=copy, env=env, check=True)

        python("setup.py", "-q", "build_ext", "--inplace", CFLAGS=FLAGS, LDFLAGS=FLAGS)
        for module in copy.glob("gen_plugins/**/*.so"):
            assert b"__asan_report" in module.read_bytes(), f"{module.name} has no sanitizer"
        sanitized = {
            "LD_PRELOAD": " ".join(libraries),
            "RUST_BACKTRACE": "0",
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",  # Python's own pools would hide overruns.
        }
        is_copy = f"import gen_plugins.trie._walk as m; assert m.__file__.startswith({str(copy)!r})"
        python("-c", is_copy, **sanitized)
        for harness in HARNESSES:
            python("-m", "fuzz.run", harness, seconds, **sanitized)
        python("-m", "pytest", "-q", "-s", *TESTS, "-k", "not triton and not torch", **sanitized)


if __name__ == "__main__":
    main(sys.argv[1])
