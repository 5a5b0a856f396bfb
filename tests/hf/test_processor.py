from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from gen_plugins import Pattern, Trie
from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor
from tests import oracles
from tests.hf.models import ALL, HUB, MIXED, PROMPT, TINY, random_ids, subject
from tests.oracles import refused

pytestmark = pytest.mark.engine

TRIE = Trie.from_sequences(MIXED + random_ids(40))
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 5, "num_return_sequences": 6},
    "beams": {"num_beams": 6, "num_return_sequences": 6},
}


def generate(it, processor, prompts=(PROMPT,), **options):
    out = it.model.generate(
        **it.pad(prompts), logits_processor=[processor], max_new_tokens=8, **options
    )
    return it.items(out, max(map(len, prompts)))


def greedy_by_hand(it, items, prompt=PROMPT):
    after, tokens = it.logprobs(prompt), ()
    while True:
        token = max(oracles.allowed(items, tokens, it.eos), key=after(tokens).__getitem__)
        if token in it.eos:
            return list(tokens)
        tokens += (token,)


@pytest.mark.parametrize("name", ALL)
def test_one_instance_serves_every_mode_in_turn(name):
    it = subject(name)
    processor = TrieLogitsProcessor.for_model(it.model, TRIE)
    torch.manual_seed(0)
    for options in (*MODES.values(), *MODES.values()):
        items = generate(it, processor, [[40, 41], PROMPT], **options)
        assert all(item in TRIE for item in items)
    assert generate(it, processor) == [greedy_by_hand(it, MIXED + random_ids(40))]


@pytest.mark.parametrize("name", ["distilgpt2", "t5", "smollm", "tiny-bart"])
@pytest.mark.parametrize("width", [1, 8, 32, 128])
def test_beams_are_valid_and_distinct(name, width):
    it, trie = subject(name), Trie.from_sequences(random_ids(600))
    processor = TrieLogitsProcessor.for_model(it.model, trie)
    items = generate(it, processor, num_beams=width, num_return_sequences=width)
    assert len({tuple(item) for item in items if item in trie}) == width


def test_stock_beams_list_an_item_once_under_several_eos_ids():
    it, trie = subject("tiny-llama"), Trie.from_sequences(random_ids(600))
    items = generate(it, TrieLogitsProcessor(trie, it.eos), num_beams=32, num_return_sequences=32)
    assert len({tuple(item) for item in items if item in trie}) == 32


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("mode", ["greedy", "beams"])
def test_a_trie_per_prompt_in_a_padded_batch_gives_what_each_gets_alone(name, mode):
    it, prompts = subject(name), [[40, 41], PROMPT]
    tries = [Trie.from_sequences(MIXED), Trie.from_sequences(random_ids(40))]
    alone = [
        item
        for trie, prompt in zip(tries, prompts, strict=True)
        for item in generate(
            it, TrieLogitsProcessor.for_model(it.model, trie), [prompt], **MODES[mode]
        )
    ]
    processor = TrieLogitsProcessor.for_model(it.model, tries)
    assert generate(it, processor, prompts, **MODES[mode]) == alone


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("how", ["assistant", "lookup"])
def test_drafts_change_nothing(name, how):
    it, items = subject(name), random_ids(500, length=6, codes=3)
    torch.manual_seed(1)
    assistant = type(it.model)(it.model.config).eval()
    assistant.generation_config.assistant_confidence_threshold = 0
    options = (
        {"assistant_model": assistant} if how == "assistant" else {"prompt_lookup_num_tokens": 3}
    )
    processor = TrieLogitsProcessor.for_model(it.model, Trie.from_sequences(items))
    for prompt in random_ids(5, length=9, codes=4, seed=1):
        assert generate(it, processor, [prompt], **options) == [greedy_by_hand(it, items, prompt)]


@pytest.mark.parametrize("mode", MODES)
def test_prompt_embeddings(mode):
    it = subject("tiny-llama")
    embeds = it.model.get_input_embeddings()(torch.tensor([PROMPT]))
    processor = TrieLogitsProcessor.for_model(it.model, TRIE)
    for _ in range(2):
        out = it.model.generate(
            inputs_embeds=embeds, logits_processor=[processor], max_new_tokens=6, **MODES[mode]
        )
        assert all(item in TRIE for item in it.items(out, 0))


@pytest.mark.parametrize("name", TINY)
def test_more_beams_than_items_give_only_items_or_are_refused(name):
    it, trie = subject(name), Trie.from_sequences([[5, 6], [7]])
    processor = TrieLogitsProcessor.for_model(it.model, trie)
    torch.manual_seed(0)
    assert all(row in trie for row in generate(it, processor, num_beams=5, num_return_sequences=5))
    assert all(
        row in trie for row in generate(it, processor, [PROMPT] * 9, num_beams=5, do_sample=True)
    )
    with refused("no item when they sample.*TrieBeamSearch"):
        generate(it, processor, num_beams=5, num_return_sequences=2, do_sample=True)
    sampling = {"num_beams": 2, "num_return_sequences": 2, "do_sample": True}
    rows = generate(it, processor, **sampling, custom_generate=TrieBeamSearch(trie))
    assert sorted(rows) == [[5, 6], [7]]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_default_length_that_would_cut_an_item_is_refused():
    model, ids = subject("tiny-llama").model, torch.tensor([PROMPT])
    fitting, long = (TrieLogitsProcessor(Trie.from_sequences([[5] * n]), 2) for n in (20, 21))
    assert model.generate(ids, logits_processor=[fitting])[0, 4:].tolist() == [5] * 20
    with refused("would cut the longest item, of 21 tokens. Set max_new_tokens"):
        model.generate(ids, logits_processor=[long])


def test_each_call_of_generate_starts_anew_whatever_its_prompt():
    it, items = subject("tiny-llama"), [[5, 6], [5, 7]]
    processor = TrieLogitsProcessor.for_model(it.model, Trie.from_sequences(items))
    prompts = [[9], [9, 5], [9, 5, 6], [9, 5, 7, 2], [9, 5]] * 3
    expected = [[greedy_by_hand(it, items, prompt)] for prompt in prompts]
    assert [generate(it, processor, [prompt]) for prompt in prompts] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda p: generate(it, processor, [p]), prompts)) == expected


def test_a_pipeline_shares_one_processor_and_a_prompt_may_open_a_span():
    model = subject("distilgpt2").model
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB["distilgpt2"])
    write = transformers.pipeline("text-generation", model, tokenizer=tokenizer)

    def answers(rule, prompts):
        options = {"logits_processor": [TrieLogitsProcessor.for_model(model, rule)]}
        rows = write(prompts, return_full_text=False, max_new_tokens=4, do_sample=False, **options)
        return [row["generated_text"] for (row,) in rows]

    things = Trie.from_strings(["the lamp", "the rug"], tokenizer, prefix=" ")
    assert set(answers(things, ["Buy", "Buy the", "Buy the rug"])) <= {" the lamp", " the rug"}
    spans = Pattern.spans(Trie.from_strings(["Qux", "Zork"], tokenizer), tokenizer)
    opened, free = answers(spans, ["I flew to [", "I flew to"])
    assert opened.startswith(("Qux]", "Zork]")) and not free.startswith(("Qux", "Zork"))


@pytest.mark.parametrize("mode", ["greedy", "sampling"])
@pytest.mark.parametrize("ban", [{"min_new_tokens": 6}, {"suppress_tokens": [6]}])
def test_the_trie_wins_with_one_warning(mode, ban):
    it = subject("tiny-llama")
    processor = TrieLogitsProcessor.for_model(it.model, Trie.from_sequences([[5, 6, 6]]))
    with pytest.warns(UserWarning, match="The trie wins") as caught:
        assert generate(it, processor, **MODES[mode], **ban)[0] == [5, 6, 6]
    assert len(caught) == 1


def allowed_after(processor, *inputs):
    for rows in inputs:
        scores = torch.zeros(len(rows), 10)
        masked = processor(torch.tensor(rows), scores)
        assert not scores.any()
    return [row.isfinite().nonzero().flatten().tolist() for row in masked]


def test_rows_follow_their_own_tokens_through_a_parent_switch():
    processor = TrieLogitsProcessor(Trie.from_sequences([[1, 2, 3], [4, 5, 6], [4, 7, 8]]), 0)
    steps = [[9], [9]], [[9, 1], [9, 4]], [[9, 4, 7], [9, 4, 5]]
    assert allowed_after(processor, *steps) == [[8], [6]]


@pytest.mark.parametrize(
    "prompt", [[9], [8, 1], [9, 7], [9, 1, 7], [9, 7, 7, 7], [8, 1, 2, 0], [9, 1, 2, 0, 5]]
)
def test_in_a_loop_of_your_own_an_input_that_cannot_continue_the_last_is_a_new_prompt(prompt):
    processor = TrieLogitsProcessor(Trie.from_sequences([[1, 2]]), 0)
    assert allowed_after(processor, [[9]], [[9, 1]], [[9, 1, 2]], [prompt]) == [[1]]


def test_a_prompt_that_continues_the_last_output_needs_reset_or_a_length():
    trie, steps = Trie.from_sequences([[1, 2]]), ([[9]], [[9, 1]], [[9, 1, 2]])
    processor = TrieLogitsProcessor(trie, [0, 3])
    assert allowed_after(processor, *steps, [[9, 1, 2, 0]]) == [[0, 3]]
    processor.reset()
    assert allowed_after(processor, [[9, 1, 2, 0]]) == [[1]]
    assert allowed_after(TrieLogitsProcessor(trie, 0, prompt_length=2), [[9, 9, 1]]) == [[2]]


def test_off_the_host_a_step_never_reads_a_value_back():
    """Meta tensors have no values, so `.item()` or `.tolist()` on one would raise."""
    processor, seen = TrieLogitsProcessor(TRIE, 2, prompt_length=4), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    for length in (4, 5, 6, 5):
        ids, scores = torch.ones(3, length, dtype=torch.long), torch.ones(3, 300)
        with Watch():
            assert processor(ids.to("meta"), scores.to("meta")).shape == (3, 300)
    assert any("scatter" in name for name in seen)
    assert not any("nonzero" in name or "local_scalar" in name for name in seen)


def test_bad_arguments_name_the_cause():
    with refused("row 0 holds the EOS token"):
        TrieLogitsProcessor(TRIE, 50)
    with refused("expected a Trie", TypeError):
        TrieLogitsProcessor("catalog.trie", 2)
    with refused("one per prompt"):
        TrieLogitsProcessor([TRIE, TRIE], 2)(torch.ones(3, 1).long(), torch.ones(3, 300))
    with refused("prompt_length is 5"):
        TrieLogitsProcessor(TRIE, 2, prompt_length=5)(torch.ones(1, 1).long(), torch.ones(1, 300))


@pytest.mark.parametrize("default", [None, 0])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prompt_length", [None, 1])
def test_a_bos_that_generate_forces_is_kept(default, mode, prompt_length, monkeypatch):
    it, trie = subject("tiny-bart"), Trie.from_sequences(random_ids(40))
    monkeypatch.setattr(it.model.generation_config, "forced_bos_token_id", default)
    processor = TrieLogitsProcessor.for_model(it.model, trie, prompt_length=prompt_length)
    options = {"logits_processor": [processor], "max_new_tokens": 6, **MODES[mode]}
    out = it.model.generate(**it.pad([PROMPT]), forced_bos_token_id=50, **options)
    assert out[:, 1].eq(50).all()
    assert all(item in trie for item in it.items(out))


def test_a_forced_bos_that_begins_the_items_is_their_first_token(monkeypatch):
    it, trie = subject("tiny-bart"), Trie.from_sequences([[50, 7], [50, 8]])
    monkeypatch.setattr(it.model.generation_config, "forced_bos_token_id", None)
    processor = TrieLogitsProcessor.for_model(it.model, trie)
    out = it.model.generate(
        **it.pad([PROMPT]), forced_bos_token_id=50, logits_processor=[processor]
    )
    assert out[0, 1:-1] in trie
