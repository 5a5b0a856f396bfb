"""The manual's code for `exact` and `eval` runs as written."""

import pytest

from tests.examples import ROOT, blocks, promised, run_commands

pytestmark = pytest.mark.engine


def test_the_example_of_exact_prints_what_its_comments_say(capsys):
    text = (ROOT / "docs/exact.md").read_text()
    exec("".join(blocks(text, "python")), {})
    assert capsys.readouterr().out.splitlines() == promised(text) != []


def test_the_ndcg_recipe_evaluates_its_cases(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    start, *recipes = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    (recipe,) = (text for text in recipes if text.startswith("From `index.json` to NDCG"))
    exec("".join(blocks(start + recipe, "python")), {})
    (command,) = blocks(recipe, "sh")
    run_commands(f"{command.strip()} > table", tmp_path)
    rows = [line.split() for line in (tmp_path / "table").read_text().splitlines()]
    assert rows[0] == ["cases", "2"] and rows[-1][:3] == ["10", "exact", "1.0000"]
