"""A pass is recorded once, as a CUDA graph would be, and replayed on other prompts and trees."""

import pytest
import torch

from gen_plugins import Trie
from gen_plugins.hf import score, search
from gen_plugins.hf.runners import graphs as fixed_cache
from gen_plugins.runtime import graphs
from tests.hf.architectures import architecture
from tests.hf.models import MIXED, PROMPT, random_ids
from tests.oracles import assert_hits
from tests.rig.site import tape

pytestmark = pytest.mark.engine

CASES = [
    (Trie.from_sequences(MIXED), [PROMPT], {}),
    (Trie.from_sequences(random_ids(9, seed=1)), [PROMPT * 5, [20, 21]], {"renormalize": True}),
]


@pytest.fixture
def recordings(monkeypatch):
    """Turns graphs on, and gets an entry for each one that is captured."""
    monkeypatch.setenv("GEN_PLUGINS_ENABLE", "graphs")
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 24)
    monkeypatch.setattr(graphs, "MOST_PROMPTS", 2)  # The interpreter pays for each tile.
    monkeypatch.setattr(fixed_cache, "_FEWEST_TOKENS", 64)
    found = []
    with tape.in_place_of_cuda_graphs():
        monkeypatch.setattr(graphs, "record", lambda *given: found.append(0) or tape.record(*given))
        yield found
        monkeypatch.undo()


def check(model, trie, prompts, options, monkeypatch):
    """Returns how many replays the search made."""
    with monkeypatch.context() as patch:
        patch.setenv("GEN_PLUGINS_DISABLE", "graphs")
        expected = search(model, trie, prompts, num_beams=3, **options)
    before = len(tape.REPLAYS)
    for hits, own in zip(
        search(model, trie, prompts, num_beams=3, **options), expected, strict=True
    ):
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in own], 1e-4)
    return len(tape.REPLAYS) - before


@pytest.fixture
def triton_in_graphs(monkeypatch):
    """The kernel runs only inside a graph's `forward`, so the rest is its oracle, and is quick."""
    forward = fixed_cache.GraphedDecoder._forward

    def with_triton(decoder, inputs):
        with monkeypatch.context() as patch:
            patch.setenv("GEN_PLUGINS_ENABLE", "graphs,triton")
            return forward(decoder, inputs)

    monkeypatch.setattr(fixed_cache.GraphedDecoder, "_forward", with_triton)


@pytest.mark.parametrize("name", ["rotary", "window and caps"])
def test_one_recording_serves_other_prompts_lengths_trees_and_weights(
    name, recordings, triton_in_graphs, monkeypatch
):
    model = architecture.__wrapped__(name).model
    assert [check(model, *case, monkeypatch) for case in CASES] == [1, 1]
    model.get_input_embeddings().weight.data.mul_(0.5)
    assert check(model, *CASES[0], monkeypatch) == 1
    with torch.inference_mode():
        found = score(model, *CASES[0][:2])
    torch.testing.assert_close(found, score(model, *CASES[0][:2]), atol=1e-4, rtol=1e-4)
    assert len(recordings) == 1
    embeddings = model.get_input_embeddings()
    embeddings.weight.data = embeddings.weight.data * 3  # At a new address.
    with torch.inference_mode():
        assert check(model, *CASES[0], monkeypatch) == 1 and len(recordings) == 2


def test_a_graph_with_a_value_baked_in_is_never_used(recordings, monkeypatch):
    """The torch attention reads the prompts' lengths on the host."""
    with pytest.warns(RuntimeWarning, match="without graphs, as its graph gave other results"):
        assert check(architecture.__wrapped__("rotary").model, *CASES[0], monkeypatch) == 0


def test_a_model_that_reads_a_value_on_the_host_runs_without_graphs(recordings, monkeypatch):
    model = architecture.__wrapped__("rotary").model
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden.sum().item() and None)
    with pytest.warns(RuntimeWarning, match="without graphs, as its capture failed"):
        assert check(model, *CASES[0], monkeypatch) == 0


def test_graphs_are_off_unless_they_are_asked_for(recordings, monkeypatch):
    monkeypatch.delenv("GEN_PLUGINS_ENABLE")
    assert check(architecture("rotary").model, *CASES[0], monkeypatch) == 0 and not recordings
