"""The text plugins inside vLLM's output processor, against vLLM without them."""

import logging
import random

import pytest
from gen_plugins.entrypoints import vllm_plugins

from gen_plugins.internals import Calls
from gen_plugins.vllm.compat.ledger import LEDGER
from tests.text.scenarios import TEXTS, in_chunks
from tests.vllm.text.front_end import (
    TOKENIZERS,
    engine_output,
    output_processor,
    request,
    stock,
    vllm_tokenizer,
    with_logprobs,
)

pytestmark = pytest.mark.engine


def outputs(tokenizer, prompt, steps, *, finish="LENGTH", candidates=None, **settings):
    """What a client sees of a request: its completion after each step."""
    processor = output_processor(tokenizer, request(prompt, **settings))
    seen = []
    for place, ids in enumerate(steps, 1):
        tops = candidates and [candidates] * len(ids)
        step = engine_output(ids, finish=finish if place == len(steps) else None)
        step, more = with_logprobs(step, tops)
        for output in processor.process_outputs([step], **more).request_outputs:
            output.outputs[0].token_ids = list(output.outputs[0].token_ids)
            seen.append(output.outputs[0])
    return seen


def random_case(rng, tokenizer):
    from vllm.sampling_params import RequestOutputKind

    added = sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()})[:12]
    added = [token_id for token_id in added if "unk" not in tokenizer.decode([token_id]).lower()]

    def phrase():
        text = rng.choice(TEXTS)
        return tokenizer.encode(text[rng.randrange(8) :], add_special_tokens=False)

    def markers():
        return rng.choices(added, k=rng.choice([0, 0, 1, 2]))

    # After a prompt of embeddings, vLLM's own Python path raises or spells "<unk>".
    embeddings = [None] if hasattr(tokenizer, "backend_tokenizer") else []
    prompt = rng.choice([*embeddings, markers() + phrase() + markers(), phrase()])
    ids = markers() + phrase() + markers() + phrase()
    finish = rng.choice(["STOP", "LENGTH"])
    ids += rng.choices(added) if finish == "STOP" else []
    text = tokenizer.decode(ids)
    starts = rng.choices(range(len(text)), k=rng.choice([0, 1, 3]))
    settings = {
        "finish": finish,
        "stop": [text[i : i + rng.randint(1, 6)] + rng.choice(["", "~"]) for i in starts],
        "min_tokens": rng.choice([0, 0, 3, 12]),
        "include_stop_str_in_output": rng.random() < 0.5,
        "skip_special_tokens": rng.random() < 0.5,
        "spaces_between_special_tokens": rng.random() < 0.5,
        "output_kind": rng.choice(list(RequestOutputKind)),
    }
    return prompt, list(filter(None, in_chunks(ids, rng, largest=rng.choice([1, 4])))), settings


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_output_equals_vllms_on_valid_text(name):
    tokenizer, rng = vllm_tokenizer(name), random.Random(0)
    import vllm  # Only now that the rig is set up.

    state = output_processor(tokenizer, request([1])).request_states["request"]
    assert type(state.detokenizer).__name__ == ("Guarded" if name == "byt5" else "RequestText")
    cases = [random_case(rng, tokenizer) for _ in range(40 if name in ("kimi", "byt5") else 300)]
    if name == "tekken" and vllm.__version_tuple__ < (0, 35):
        # Older releases garble split characters when they keep special tokens.
        cases = [case for case in cases if case[2]["skip_special_tokens"]]
    with stock():
        expected = [
            outputs(tokenizer, prompt, steps, **settings) for prompt, steps, settings in cases
        ]
    for (prompt, steps, settings), theirs in zip(cases, expected, strict=True):
        assert outputs(tokenizer, prompt, steps, **settings) == theirs, (prompt, steps, settings)


@pytest.mark.parametrize(
    ("name", "prompt", "ids", "text"),
    [
        ("gpt2", [15496, 995, 172, 253], [246, 222, 0], "😀!"),
        ("byte-fallback", [1], [264, 13, 131, 287], "a\n\ufffd b"),
        ("gpt2", [0], [100] * 4000, "\ufffd" * 4000),
        ("gpt2", [0], [15496, 4210, 4210], "Hello\ufffd\ufffd"),
        ("gpt2", [0], [*[50256, 60000, -1] * 2000, 995], " world"),
        ("gpt2", [0], [15496, 47249], "Hello"),
        ("gpt2", [0], [15496, 30325], "Hello "),  # The last token is a space and 3 bytes of 4.
        ("tekken", None, [1195, 1169], "é"),
        ("tekken", [1], [9, 3, 1091], "[TOOL_CALLS]["),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_awkward_tokens(name, prompt, ids, text):
    assert outputs(vllm_tokenizer(name), prompt, [[token_id] for token_id in ids])[-1].text == text


def test_a_long_text_is_cut_at_its_stop_string():
    ids = vllm_tokenizer("gpt2").encode("many words " * 500 + "THE END and more")
    (*_, last) = outputs(vllm_tokenizer("gpt2"), [0], [ids[:700], ids[700:]], stop="s THE E")
    assert last.text == ("many words " * 500)[:-2]


def token_texts(name, ids, candidates, **settings):
    (*_, last) = outputs(
        vllm_tokenizer(name),
        [1],
        [[i] for i in ids],
        candidates=candidates,
        logprobs=len(candidates),
        **settings,
    )
    return [[entry.decoded_token for entry in position.values()] for position in last.logprobs]


@pytest.mark.parametrize("flat", [False, True])
def test_candidates_that_complete_no_character_stay_distinct(flat):
    assert token_texts("gpt2", [47249, 232, 232], [160, 161, 222, 995], flat_logprobs=flat) == [
        [r"bytes:\xf0\x9f\x98", r"bytes:\xe4", r"bytes:\xe5", r"bytes:\x80", " world"],
        ["😊", r"bytes:\xe4", r"bytes:\xe5", "😀", " world"],
        [r"bytes:\x8a", r"bytes:\xe4", r"bytes:\xe5", r"bytes:\x80", " world"],
    ]


def test_an_unknown_candidate_is_empty_and_a_real_replacement_is_text():
    assert token_texts("byte-fallback", [1526], [-1, 32005]) == [[" world", "", ""]]
    assert token_texts("gpt2", [160, 4210], [-1]) == [[r"bytes:\xe4", ""], ["\ufffd", ""]]


@pytest.mark.parametrize("name", ["gpt2", "byte-fallback", "unigram", "tekken"])
def test_token_text_equals_vllms_where_it_has_any(name):
    ids = vllm_tokenizer(name).encode("Hi 😊, é 你好 and\nso  on", add_special_tokens=False)
    with stock():
        theirs = token_texts(name, ids, ids[:1])
    ours = token_texts(name, ids, ids[:1])
    assert [["" if text.startswith("bytes:") else text for text in row] for row in ours] == theirs


@pytest.mark.parametrize("asked", [0, 2, -1])
def test_logprobs_ranks_and_widths_equal_vllms(asked):
    case = vllm_tokenizer("gpt2"), [0], [[15496], [995, 11, 0]]
    with stock():
        theirs = outputs(*case, candidates=[13, 995, 290], logprobs=asked)
    assert outputs(*case, candidates=[13, 995, 290], logprobs=asked) == theirs


def test_a_request_that_fails_is_aborted_and_its_neighbour_goes_on():
    processor = output_processor(vllm_tokenizer("gpt2"), request([0], "bad"), request([0], "good"))
    steps = [engine_output([15496, None, 995], "bad"), engine_output([995], "good")]
    result = processor.process_outputs(steps)
    completions = [output.outputs[0] for output in result.request_outputs]
    assert [(each.text, each.finish_reason, each.stop_reason) for each in completions] == [
        ("Hello", "error", None),
        (" world", None, None),
    ]
    assert (result.reqs_to_abort, list(processor.request_states)) == (["bad"], ["good"])


@pytest.mark.parametrize("how", ["disabled", "misfit"])
def test_a_plugin_that_steps_aside_patches_nothing(monkeypatch, caplog, how):
    tokenizer = vllm_tokenizer("gpt2")
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with stock():
        if how == "disabled":
            monkeypatch.setenv("GEN_PLUGINS_DISABLE", "detokenizer")
        else:
            monkeypatch.setitem(LEDGER, "detokenizer", (Calls("vllm", "gone"),))
        vllm_plugins.register_detokenizer()
        vllm_plugins.register_token_text()
        state = output_processor(tokenizer, request([0])).request_states["request"]
        assert type(state.detokenizer).__name__ == "FastIncrementalDetokenizer"
        assert token_texts("gpt2", [160], [995]) == [[r"bytes:\xe4", " world"]]
    assert ("vllm.gone is missing" in caplog.text) == (how == "misfit")
