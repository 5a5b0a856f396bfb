"""The examples in the docstrings of `Trie` and `Pattern` run as they are written."""

import doctest

import pytest

from gen_plugins import Pattern, Trie

NEEDS_XGRAMMAR = {"Pattern.json"}
PUBLIC = [
    pytest.param(kind, name, id=label, marks=[pytest.mark.engine] * (label in NEEDS_XGRAMMAR))
    for kind in (Trie, Pattern)
    for name in ("", *(name for name in vars(kind) if name[0] != "_"))
    for label in [f"{kind.__name__}.{name}"]
]


@pytest.mark.parametrize(("kind", "name"), PUBLIC)
def test_the_example_runs(kind, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (getattr(kind, name) if name else kind).__doc__
    example = doctest.DocTestParser().get_doctest(
        text, {"Pattern": Pattern, "Trie": Trie}, name, None, 0
    )
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
