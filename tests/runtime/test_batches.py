"""A batch is arrays: the number of torch operations does not grow with the prompts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gen_plugins import Trie, hf, pytorch
from tests.hf.models import random_ids, subject

pytestmark = pytest.mark.engine
TRIE = Trie.from_sequences(random_ids(3000, codes=14))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def count_of(name, call, prompts):
    """Prompts of two lengths, each with a filter and items of its own."""
    tries = [TRIE.filter(exclude=[number + 100]) for number in range(prompts)]
    rows = [[5 + number] * (4 + number % 2) for number in range(prompts)]
    if name == "step":
        engine, model = pytorch, lambda _, logits: 2 * logits
        inputs = {"state": torch.randn(prompts, 120, requires_grad=True)}
    else:
        engine, model, inputs = hf, subject(name).model, subject(name).pad(rows)
        model.zero_grad()
    with Operations() as operations:
        if call == "search":
            engine.search(model, tries, **inputs)
        else:
            items = [[number, 1500 - number] for number in range(prompts)]
            engine.score(model, tries, items=items, **inputs).sum().backward()
    return operations.count


@pytest.mark.parametrize("call", ["search", "score"])
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-bart", "step"])
def test_four_times_the_prompts_take_no_more_operations(name, call):
    _, few, many = (count_of(name, call, prompts) for prompts in (6, 6, 24))  # The first warms up.
    assert many <= few
