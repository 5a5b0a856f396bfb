"""From a wheel, a source archive and a git URL, into a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.examples import ROOT

pytestmark = pytest.mark.engine

UV = find_uv_bin()
JOB = """
import importlib.util, sys
from gen_plugins import Detokenizer, GenPluginsError, Trie

assert importlib.util.find_spec("torch") is None
tokens = [Trie.load("a.trie").next_tokens([])[0]]
print(Detokenizer.from_pretrained("openai-community/gpt2").decode(tokens))
try:
    import gen_plugins.hf
except GenPluginsError as error:
    print(error)
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["CFLAGS"] = "-O0 -g0"  # Three builds, and none is timed.
    return subprocess.check_output(command, cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the files that are not ignored, and what is built from it."""
    folder = tmp_path_factory.mktemp("sources")
    names = run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for step in ("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "All"):
        run("git", *step, cwd=folder)
    run(UV, "build", "-q", "-p", sys.executable, cwd=folder)  # The wheel comes from the archive.
    return {
        "wheel": str(next(folder.glob("dist/*.whl"))),
        "archive": str(next(folder.glob("dist/*.tar.gz"))),
        "git": f"git+{folder.as_uri()}",
        "unbuilt": folder,
    }


@pytest.mark.parametrize("source", ["wheel", "archive", "git"])
def test_builds_a_trie_and_decodes_without_any_extra(sources, source, tmp_path):
    run(UV, "venv", "-q", "-p", sys.executable, "env", cwd=tmp_path)
    run(UV, "pip", "install", "-q", "-p", "env", sources[source], cwd=tmp_path)
    (tmp_path / "items.txt").write_text("Paris\n")
    build = "build", "items.txt", "--tokenizer", "openai-community/gpt2", "-o", "a.trie"
    run(tmp_path / "env/bin/gen-plugins", *build, cwd=tmp_path)
    text, missing = run(tmp_path / "env/bin/python", "-c", JOB, cwd=tmp_path).splitlines()
    assert text == "Paris"
    assert "'transformers' extra" in missing


def test_the_wheel_has_types_for_every_compiled_module(sources):
    names = set(zipfile.ZipFile(sources["wheel"]).namelist())
    stubs = {
        str(p.relative_to(ROOT).with_suffix(".pyi")) for p in ROOT.glob("gen_plugins/**/*.pyx")
    }
    assert stubs and {"gen_plugins/py.typed", *stubs} <= names


def test_an_unbuilt_checkout_says_how_to_build_it(sources):
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import gen_plugins"],
        cwd=sources["unbuilt"],
        env={"PYTHONPATH": libraries},
        capture_output=True,
        text=True,
    )
    assert "is not built" in result.stderr and "pip install -e ." in result.stderr
