"""Makes a bare checkout runnable on a GPU machine with no network. See docs/gpu.md.

    prepare.py gather WHEELS VERSION   Where there is a network: download wheels for that Python.
    prepare.py install WHEELS SITE     On the machine: unpack what it lacks, and build in place.

What is needed comes from pyproject.toml. The machine's own environment is never changed.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 40_000_000
# The machine must have these, and Triton. They are large.
ITS_OWN = ("torch", "numpy", "Cython")
# pip takes only the platforms that are named. These are x86-64 Linux up to Ubuntu 22.04's glibc.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]


def requirements():
    """What `gen_plugins.hf` needs, and what builds the core."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["transformers"]
    needed += settings["build-system"]["requires"]
    return [each for each in needed if not each.startswith(ITS_OWN)]


def gather(wheels, python_version):
    """pip itself comes too, since an environment made by uv has none."""
    shutil.rmtree(wheels, ignore_errors=True)
    target = ["--python-version", python_version, *(f"--platform={each}" for each in PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", wheels]
    subprocess.run([*pip, *target, "pip", *requirements()], check=True)
    for name in ITS_OWN:
        for wheel in Path(wheels).glob(f"{name}-*"):
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in Path(wheels).iterdir()]
    print(f"{wheels}: {len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES / 1e6:.0f} MB.")


def install(wheels, site):
    unpack(wheels, site)
    if not is_built():
        print("Building the core in place", flush=True)
        build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"]
        subprocess.run(build, cwd=ROOT, check=True)


def unpack(wheels, site):
    """`site` is first on PYTHONPATH, so a second run finds nothing lacking."""
    if pip_wheel := next(Path(wheels).glob("pip-*.whl"), None):
        pip = [sys.executable, pip_wheel / "pip", "--isolated", "install", "-q", "--no-index"]
        plan = [*pip, "--find-links", wheels, "--dry-run", "--report", "-", *requirements()]
        report = json.loads(subprocess.run(plan, check=True, stdout=subprocess.PIPE).stdout)
        if lacking := [each["download_info"]["url"] for each in report["install"]]:
            print("Unpacking", *(url.rpartition("/")[2] for url in lacking), sep="\n  ", flush=True)
            options = "--no-deps", "--no-compile", "--upgrade", "--root-user-action=ignore"
            subprocess.run([*pip, *options, "--target", site, *lacking], check=True)
    else:
        print(f"{wheels} has no wheels, so only what is installed is used. See `make gpu-wheels`.")


def is_built():
    """Whether each Cython module is compiled for this Python, and is newer than its sources."""
    package, suffix = ROOT / "gen_plugins", sysconfig.get_config_var("EXT_SUFFIX")
    headers = [*package.rglob("*.pxd"), *package.rglob("*.h")]
    return all(
        (module := source.with_suffix(suffix)).exists()
        and all(module.stat().st_mtime >= each.stat().st_mtime for each in (source, *headers))
        for source in package.rglob("*.pyx")
    )


if __name__ == "__main__":
    {"gather": gather, "install": install}[sys.argv[1]](*sys.argv[2:])
