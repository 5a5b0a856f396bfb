"""The recipes run as written, and print what their comments say."""

import re
import time

import pytest

from tests.examples import ROOT, blocks, promised, run_commands
from tests.rig import serve

pytestmark = pytest.mark.engine

START, *REST = re.split("^## ", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
RECIPES = {text.partition("\n")[0]: text for text in REST if blocks(text, "python")}
SERVING = RECIPES.pop("Serve with filters, and update the catalog")
ON_THAT_SERVER = "".join(
    RECIPES.pop(title) for title in list(RECIPES) if "the server above" in RECIPES[title]
)


@pytest.mark.parametrize("title", RECIPES)
def test_with_transformers(title, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(START + RECIPES[title], "python")), {})
    assert capsys.readouterr().out.splitlines() == promised(RECIPES[title]) != []


def test_with_a_server(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    first, update = blocks(SERVING, "sh")
    model, *flags = run_commands(first, tmp_path)
    flags = [flag.replace("=", f"={tmp_path}/") for flag in flags]
    with serve(model, *flags) as server:
        capsys.readouterr()
        code = "".join(blocks(SERVING + ON_THAT_SERVER, "python"))
        exec(code.replace("http://127.0.0.1:8000", server.url.removesuffix("/v1")), names := {})
        assert capsys.readouterr().out.splitlines() == promised(SERVING + ON_THAT_SERVER)
        run_commands(f"MODEL={model}\n{update}", tmp_path)
        deadline = time.monotonic() + 60
        while sorted(names["recommend"]()) != [2, 3]:
            assert time.monotonic() < deadline
            time.sleep(0.2)


def test_the_recipe_for_rollouts_quotes_the_example_that_is_run():
    (quoted,) = blocks("".join(REST), "py")
    load, reset, *_ = quoted.splitlines()
    example = (ROOT / "examples/grpo.py").read_text()
    assert all(part in example for part in (load, reset, *re.findall(r"\w+=(?:1|True)", quoted)))
