"""Our streamers in a real `generate`, and beside the stock ones."""

import gc
import weakref
from threading import Thread

import pytest

from gen_plugins import GenPluginsError
from tests.text import families

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def streamers():
    from gen_plugins.hf import streamers

    return streamers


def feed(streamer, prompt, *steps):
    import torch

    for ids in ([prompt], *steps):
        streamer.put(torch.tensor(ids))
    streamer.end()
    return list(streamer)


@pytest.mark.parametrize("skip_prompt", [False, True])
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}])
def test_generate_streams_the_text_that_it_returns(streamers, capsys, skip_prompt, options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer, prompt = families.auto(families.GPT2), "你好 😊 你好 😊 你好 😊 你"
    inputs = {**tokenizer(prompt, return_tensors="pt"), "max_new_tokens": 12, **options}
    inputs["eos_token_id"] = None

    printer = streamers.TextStreamer(tokenizer, skip_prompt)
    text = tokenizer.decode(model.generate(**inputs, streamer=printer)[0])
    text = text.removeprefix(prompt) if skip_prompt else text
    assert capsys.readouterr().out == text + "\n"

    iterator = streamers.TextIteratorStreamer(tokenizer, skip_prompt, timeout=60)
    Thread(target=model.generate, kwargs={**inputs, "streamer": iterator}).start()
    assert "".join(iterator) == text


def test_the_first_word_keeps_its_space_each_time_the_streamer_is_used(streamers):
    streamer = streamers.TextIteratorStreamer(families.llama_v1(), skip_prompt=True)
    assert feed(streamer, [22557], [1526]) == [" world", ""]
    assert feed(streamer, [22557, 231], [[192, 163]], [231]) == ["你", "", "\ufffd"]


@pytest.mark.parametrize(
    "options", [{}, {"skip_special_tokens": True}, {"clean_up_tokenization_spaces": True}]
)
@pytest.mark.parametrize("tokenizer", [lambda: families.auto(families.T5), families.byt5])
def test_the_text_is_the_stock_streamers(streamers, tokenizer, options):
    import transformers

    tokenizer, options = tokenizer(), {"clean_up_tokenization_spaces": False, **options}
    first, *rest = tokenizer.encode("Well , it is caf\xe9 time .")
    ours, stock = (
        "".join(feed(module.TextIteratorStreamer(tokenizer, **options), [first], *zip(rest)))
        for module in (streamers, transformers)
    )
    assert ours == stock
    assert "it is café" in ours


def test_a_batch_is_refused(streamers):
    import torch

    with pytest.raises(GenPluginsError, match="batch size 1"):
        streamers.TextStreamer(families.byt5()).put(torch.ones(2, 3, dtype=torch.long))


def test_a_table_is_built_once_follows_added_tokens_and_goes_with_its_tokenizer(streamers):
    tokenizer = families.byt5()
    first, second = (streamers.TextStreamer(tokenizer) for _ in range(2))
    assert first._detokenizer is second._detokenizer
    tokenizer.add_tokens(["<new>"])
    assert feed(streamers.TextIteratorStreamer(tokenizer), [len(tokenizer) - 1]) == ["<new>", ""]
    gone = weakref.ref(tokenizer)
    del tokenizer, first, second
    gc.collect()
    assert gone() is None
