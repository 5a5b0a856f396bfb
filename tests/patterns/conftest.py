import functools

import pytest

from tests.patterns.support import Case
from tests.text import families

TOKENIZERS = {
    "byte-level": lambda: families.rust(families.GPT2),
    "byte-fallback": families.llama_v1,
    "unigram": lambda: families.auto("FacebookAI/xlm-roberta-base"),
}


@functools.cache
def load(name):
    return Case(name, TOKENIZERS[name]())


@pytest.fixture(params=families.params(["byte-level"], ["byte-fallback", "unigram"]))
def case(request):
    return load(request.param)


@pytest.fixture
def gpt2():
    return load("byte-level")
