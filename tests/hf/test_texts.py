"""Texts and chats as prompts, the check of the tokenizer, and plain questions to real models."""

from functools import cache

import pytest
import torch
from transformers import AutoTokenizer

from gen_plugins import Pattern, Trie
from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor, score, search
from tests.hf.models import HUB, subject
from tests.oracles import refused

pytestmark = pytest.mark.engine

FACTS = {
    "The capital of France is": "Paris",
    "The Statue of Liberty stands in the harbor of": "New York",
    "The language that people speak in Germany is": "German",
    "Monday, Tuesday, Wednesday,": "Thursday",
}
# Long names win under a length penalty, and common words where no end is scored.
OTHERS = [
    "The",
    "It",
    "the",
    "a",
    "Rio de Janeiro",
    "United States of America",
    "Spanish",
    "Sunday",
]


@cache
def loaded(name):
    return subject(name).model, AutoTokenizer.from_pretrained(HUB[name])


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("name", ["distilgpt2", "smollm"])
def test_real_models_answer_plain_questions_under_the_defaults(name):
    model, tokenizer = loaded(name)
    names = [*FACTS.values(), *OTHERS]
    trie = Trie.from_strings(names, tokenizer, prefix=["", " "])
    found = search(model, trie, list(FACTS), tokenizer=tokenizer)
    assert [hits[0].items for hits in found] == [[answer] for answer in FACTS.values()]
    with torch.no_grad():
        best = score(model, trie, list(FACTS), tokenizer=tokenizer).argmax(1)
    assert [names[n] for n in best] == list(FACTS.values())


def test_each_form_of_a_prompt_gives_the_hits_of_its_tokens():
    model, tokenizer = loaded("smollm")
    trie = Trie.from_strings(["Rome", "Paris"], tokenizer)
    question = "Name the capital of France in one word."
    begun = [*chat(question), {"role": "assistant", "content": "It is:"}]
    plain = tokenizer.encode(question)
    asked = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True).input_ids
    continued = tokenizer.apply_chat_template(begun, continue_final_message=True).input_ids
    forms = [question, {"prompt": question}, plain, {"prompt_token_ids": plain}, chat(question)]
    forms += [{"messages": begun, "continue_final_message": True}]
    found = search(model, trie, forms, tokenizer=tokenizer)
    assert found == search(model, trie, [*[plain] * 4, asked, continued])
    (alone,) = search(model, trie, chat(question), tokenizer=HUB["smollm"])
    assert alone[0].items == found[4][0].items == ["Paris"]


def test_a_thought_s_marks_may_be_text():
    model, tokenizer = loaded("distilgpt2")
    think = {"max_tokens": 1, "until": ".", "then": " I go to"}
    trie = Trie.from_strings(["Rome"], tokenizer, prefix=" ")
    ((hit,),) = search(model, trie, "Hello", tokenizer=tokenizer, think=think)
    assert tokenizer.decode(hit.thought_ids).endswith(". I go to")


@pytest.mark.parametrize(
    ("prompts", "message", "kind"),
    [
        (["Hi", ""], "prompt 1 is empty", ValueError),
        (["\ud800"], "prompt 0 is not valid Unicode", ValueError),
        (chat("Hi"), "cannot encode the chat of prompt 0", ValueError),
        (chat([{"type": "image"}]), "it has images or audio", ValueError),
        ({"messages": chat("Hi"), "top_k": 1}, "cannot have 'top_k'", TypeError),
        ({"input_ids": [[5]]}, "must have messages", TypeError),
    ],
)
def test_a_bad_prompt_is_refused(prompts, message, kind):
    model, tokenizer = loaded("distilgpt2")
    with refused(message, kind):
        search(model, Trie.from_sequences([[5]]), prompts, tokenizer=tokenizer)


ENTRIES = {
    "search": lambda model, trie, **more: search(model, trie, [[5]], **more),
    "score": lambda model, trie, **more: score(model, trie, [[5]], **more),
    "processor": TrieLogitsProcessor.for_model,
    "generate": lambda model, trie, **more: model.generate(
        torch.tensor([[5]]), max_new_tokens=2, custom_generate=TrieBeamSearch(trie, **more)
    ),
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_another_tokenizer_s_trie_is_refused_and_the_own_tokenizer_settles_it(entry, monkeypatch):
    model, tokenizer = loaded("distilgpt2")
    other = Trie.from_strings(["Paris", "Rome"], HUB["smollm"], prefix=" ")
    for trie, more in (other, {}), (other.filter(exclude=["Rome"]), {"tokenizer": tokenizer}):
        with refused("built for another tokenizer"):
            entry(model, trie, **more)
    own = Trie.from_strings(["Paris"], tokenizer, prefix=" ")
    monkeypatch.setattr(model.generation_config, "eos_token_id", tokenizer.encode("\n"))
    with refused("pass it as tokenizer="):
        entry(model, own)
    assert entry(model, own, tokenizer=tokenizer) is not None


def test_another_tokenizer_s_pattern_is_refused():
    pattern = Pattern.list(Trie.from_strings(["Paris"], HUB["smollm"]), HUB["smollm"])
    with refused("built for another tokenizer"):
        TrieLogitsProcessor.for_model(loaded("distilgpt2")[0], pattern)
