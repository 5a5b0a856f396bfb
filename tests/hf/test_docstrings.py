"""The examples in the docstrings of the transformers adapter run as they are written."""

import doctest
import inspect

import pytest

from gen_plugins import GenPluginsError, Hit, hf

pytestmark = pytest.mark.engine

PUBLIC = [getattr(hf, name) for name in hf.__all__]
PUBLIC += [hf.TrieLogitsProcessor.for_model, GenPluginsError, Hit]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_example_runs(public):
    names = dict(vars(inspect.getmodule(public)))
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
