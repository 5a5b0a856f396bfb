"""The commands for a GPU machine, run as they are there, with DEVICE=cpu."""

import re
import subprocess
import sys
import zipfile

import pytest

from tests.examples import ROOT
from tests.gpu import prepare

pytestmark = pytest.mark.engine


def make(target, *settings):
    """Without any wheels that have been gathered for another Python."""
    settings += "DEVICE=cpu", f"PYTHON={sys.executable}", "WHEELS=build/none", "SITE=build/none"
    command = ["make", target, *settings]
    ran = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return ran.returncode, ran.stdout.decode()


def test_the_checks_pass_and_skip_only_what_a_cpu_lacks():
    status, output = make("test-gpu")
    assert status == 0, output
    outcomes = dict(
        re.findall(r"^(test_\w+) \(.*?\.\.\. .*?(ok|skipped '.*?')$", output, re.M | re.S)
    )
    assert f"Ran {len(outcomes)} tests" in output
    assert outcomes["test_smollm2_finds_the_cpu_path_s_countries"] == "ok"
    lacks = "waits", "CUDA graphs", "bfloat16 in Triton", "programs that run at once"
    reasons = ["SmolLM2 itself is at hand", *(f"a CPU has no {each}" for each in lacks)]
    assert set(outcomes.values()) == {"ok", *(f"skipped '{reason}'" for reason in reasons)}


def test_the_benchmark_checks_its_results_and_writes_its_tables(tmp_path):
    status, output = make("bench-gpu", f"PAGE={tmp_path / 'page.md'}")
    assert status == 0, output
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "A rehearsal on a CPU" in page
    assert re.findall("^### .*", page, re.M) == re.findall("^### .*", output, re.M)
    assert re.search(r"^\| 20 tokens, 4 beams (\| [\d.]+ [µm]?s ){3,}\| 17.6 ms \|$", page, re.M)
    for stage in "All ranking", "The same with a `where`, 100 exclusions and a boost":
        launches, operations, waits = re.search(
            rf"{stage} \| (\d+) \| (\d+) \| (\d+)", page
        ).groups()
        assert (launches, waits) == ("3", "3") and int(operations) <= 47
    assert "| FP8 inputs | The tree |" in page
    # Tokens, beams, launches if flat and if nested, programs, and programs with work.
    assert "| 1,000 | 32 | 1 | 2 | 128 | 64 |" in page


def test_only_the_wheels_that_the_machine_lacks_are_unpacked(tmp_path, monkeypatch):
    wheels, site = tmp_path / "wheels", tmp_path / "site"
    monkeypatch.setattr(prepare, "requirements", lambda: ["numpy>=2", "lacking>=2"])
    wheels.mkdir()
    fetch = [ROOT / ".venv-tools/bin/python", "-m", "pip", "download", "-q", "-d", wheels, "pip"]
    subprocess.run(fetch, check=True)
    for name in "numpy", "lacking":
        with zipfile.ZipFile(wheels / f"{name}-99-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 99", "RECORD": ""}
            files["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
            for file, text in files.items():
                wheel.writestr(f"{name}-99.dist-info/{file}", text)
    prepare.unpack(wheels, site)
    assert [path.name for path in site.glob("*.py")] == ["lacking.py"]
