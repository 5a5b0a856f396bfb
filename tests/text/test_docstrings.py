"""The examples in the docstrings of `gen_plugins.text` run, and print what they show."""

import doctest

import pytest

from gen_plugins import text
from gen_plugins.text import Chunk, Detokenizer, Stream, Token

METHODS = [
    getattr(owner, name)
    for owner in (Detokenizer, Stream)
    for name in vars(owner)
    if not name.startswith("_") and callable(getattr(owner, name))
]


@pytest.mark.filterwarnings("ignore:.*tokenizer.json")
@pytest.mark.parametrize("public", [Chunk, Detokenizer, Stream, Token, *METHODS])
def test_each_public_name_has_an_example_that_runs(public):
    names = dict(vars(text))
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
