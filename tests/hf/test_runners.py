"""The runtime's scenarios on the three runners of transformers."""

import pytest
import torch

from gen_plugins.hf.inputs.generate import in_generate
from gen_plugins.hf.runners.forced import ForcedRunner
from gen_plugins.hf.runners.plain import PlainRunner
from gen_plugins.hf.runners.tree import TreeModelRunner
from tests.hf.models import subject
from tests.runtime.scenarios import SCENARIOS, Engine

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("kind", [TreeModelRunner, PlainRunner, ForcedRunner])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(kind, scenario):
    it = subject("tiny-llama")

    def run(prompts, keeps, work):
        def with_runner(model, prepared):
            options = {"keeps": keeps, "looks_ahead": True} if kind is TreeModelRunner else {}
            runner = kind(model, 300, prepared, **options)
            runner.can_narrow = True
            return work(runner)

        return in_generate(it.model, {"input_ids": torch.tensor(prompts)}, with_runner)

    scenario(Engine(it, run, returns_to_nodes=kind is not PlainRunner))
