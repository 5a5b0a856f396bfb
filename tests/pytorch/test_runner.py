"""The runtime's scenarios on a step function: a transformers model, run as any other would be."""

import pytest
import torch

from gen_plugins.pytorch.runner import State, StepRunner
from tests.hf.models import subject
from tests.runtime.scenarios import SCENARIOS, Engine

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("scenario", SCENARIOS[:-1])  # The last is for a fast path.
@torch.no_grad()
def test_scenario(scenario):
    it = subject("tiny-llama")

    def step(prefixes, tokens):
        tokens = torch.cat([tokens, prefixes[:, -1:]], 1)
        return it.model(tokens).logits[:, -1], tokens

    def run(prompts, keeps, work):
        return work(StepRunner(step, State(torch.tensor(prompts)), work.args[0], most_rows=5))

    scenario(Engine(it, run))
