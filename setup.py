"""Finds the packages and compiles the Cython core. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

# Older compilers vectorise only at -O3. Whoever sets a level in CFLAGS keeps it.
keeps_flags = sys.platform == "win32" or "-O" in os.environ.get("CFLAGS", "")

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        extra_compile_args=[] if keeps_flags else ["-O3", "-g0"],
    )
    for source in sorted(Path("gen_plugins").rglob("*.pyx"))
]

setup(
    packages=[
        *find_packages(include=["gen_plugins*"]),
        "gen_plugins.entrypoints",
        *(f"gen_plugins.entrypoints.{name}" for name in find_packages("entrypoints")),
    ],
    ext_modules=cythonize(extensions, build_dir="build", language_level=3),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
