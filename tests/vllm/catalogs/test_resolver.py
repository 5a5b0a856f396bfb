"""From a request to its constraint, and from that constraint's recipe back to the same trie."""

import asyncio
import shutil
import threading
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gen_plugins import Detokenizer, Trie
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.vllm.catalogs import choices, resolver
from gen_plugins.vllm.catalogs.recipes import Model, RecipeBook
from gen_plugins.vllm.catalogs.requests import Stops, TrieRequest, meant_argument
from gen_plugins.vllm.catalogs.resolver import Resolver
from gen_plugins.vllm.catalogs.store import TrieStore
from tests import oracles
from tests.oracles import catalogs, refused

GPT2 = "openai-community/gpt2"
MANY = [f"item {n} of the shop" for n in range(3000)]


@cache
def model(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    size, detokenizer = len(tokenizer), Detokenizer.from_tokenizer(tokenizer)
    return Model(tokenizer, tokenizer.backend_tokenizer, detokenizer, (size,), size + 1)


def serving(folder=None, trie=None, name=GPT2, one_machine=True):
    if trie is not None:
        trie.save(folder / "a.trie")
    store = TrieStore({} if trie is None else {"a": folder / "a.trie"})
    return Resolver(store, model(name), one_machine=one_machine)


def test_a_choice_gets_no_space_in_front_and_one_that_is_altered_is_left_to_the_engine():
    t5 = serving(name="google-t5/t5-small")
    first = t5.resolve(TrieRequest(choice=["ing", " house"])).trie.next_tokens([])
    tokenizer = model("google-t5/t5-small").tokenizer
    assert sorted(tokenizer.convert_ids_to_tokens(first)) == ["ing", "▁house"]
    assert t5.resolve(TrieRequest(choice=["日本"])) is None
    assert (
        serving(name="google-bert/bert-base-uncased").resolve(TrieRequest(choice=["Paris"])) is None
    )


def test_the_cache_of_choices_is_bounded_and_tells_lists_apart(monkeypatch):
    monkeypatch.setattr(resolver, "CHOICE_CACHE_BYTES", 30_000)
    resolve = serving().resolve
    first = resolve(TrieRequest(choice=["a", "bc"]))
    assert resolve(TrieRequest(choice=["a", "bc"])) is first
    assert resolve(TrieRequest(choice=["ab", "c"])) is not first
    for other in "bcde":
        resolve(TrieRequest(choice=[other]))
    assert resolve(TrieRequest(choice=["a", "bc"])) is not first


def test_a_list_is_built_once_and_small_work_goes_past_it(monkeypatch, tmp_path):
    built, release, build = [], threading.Event(), choices.ChoiceBuilder.build

    def held(builder, strings):
        built.append(len(strings))
        assert len(strings) < 100 or release.wait(60)
        return build(builder, strings)

    async def scenario():
        resolve = serving(tmp_path, Trie.from_sequences([[1], [2]])).resolve_async
        release.set()
        await resolve(TrieRequest(choice=MANY[:200]))
        release.clear()
        lists = [MANY, MANY[1:], *[MANY] * 7, MANY[2:]]  # Every building thread is kept busy.
        slow = [asyncio.create_task(resolve(TrieRequest(choice=each))) for each in lists]
        while len(built) < 3:
            await asyncio.sleep(0.01)
        slow.pop(0).cancel()  # Others wait for the same build.
        slow.pop().cancel()  # Nobody else wants this list, so it is never built.
        cached, new = TrieRequest(choice=MANY[:200]), TrieRequest(choice=["yes", "no"])
        for request in cached, new, TrieRequest("a", exclude=range(1, 5000), stops=Stops(("x",))):
            await asyncio.wait_for(resolve(request), 20)
        assert not any(task.done() for task in slow)
        release.set()
        return await asyncio.gather(*slow)

    monkeypatch.setattr(choices.ChoiceBuilder, "build", held)
    assert len(set(asyncio.run(scenario())[1:])) == 1
    assert sorted(built) == [2, 200, 2999, 3000]


@given(catalogs(), st.data())
def test_a_recipe_gives_another_process_the_same_trie(tmp_path, sequences, data):
    rows, whole = st.lists(st.integers(1, 30)), Trie.from_sequences(sequences)
    include, exclude = data.draw(st.none() | rows.map(lambda ids: [0, *ids])), data.draw(rows)
    constraint = serving(tmp_path, whole).resolve(TrieRequest("a", include, exclude))
    made, expected = (
        RecipeBook().get(constraint.recipe),
        whole.filter(include=include, exclude=exclude),
    )
    for prefix in oracles.prefixes(sequences):
        assert made.next_tokens(prefix) == expected.next_tokens(prefix)
        assert (prefix in made) == (prefix in expected)
    assert made.max_length == expected.max_length
    assert catalog_tokens(made).tolist() == catalog_tokens(whole).tolist()


@pytest.mark.parametrize("kind", ["choice", "include", "exclude"])
def test_a_large_list_is_one_file_that_lives_with_its_requests(tmp_path, shared, kind, monkeypatch):
    monkeypatch.setattr(resolver, "CHOICE_CACHE_BYTES", 1)
    resolve = serving(tmp_path, Trie.from_sequences(np.arange(9000).reshape(-1, 1))).resolve
    asked = (
        TrieRequest(choice=MANY) if kind == "choice" else TrieRequest("a", **{kind: range(4000)})
    )
    first, second = resolve(asked), resolve(asked)
    assert len(repr(first.recipe)) < 400 and len(shared()) == 2
    shutil.rmtree(shared()[0].parent)
    third = resolve(asked)
    assert len(RecipeBook().get(third.recipe)) == len(first.trie)
    del first, second, third
    assert not [path for path in shared() if path.suffix == ".blob"]


def test_another_machine_gets_the_outline_and_reads_its_own_copy(tmp_path, shared):
    resolve = serving(tmp_path, Trie.from_sequences([[n] for n in range(5000)]), one_machine=False)
    recipe = resolve.resolve(TrieRequest("a", exclude=range(4999))).recipe
    del resolve
    assert not shared()
    assert RecipeBook().get(recipe).next_tokens([]) == [4999]
    Trie.from_sequences([[3]]).save(tmp_path / "a.trie")
    with refused("does not have version"):
        RecipeBook().get(recipe)


TEXTS = st.text("ab\n é", min_size=1, max_size=6)


@given(st.lists(TEXTS, min_size=1, max_size=8, unique=True), st.lists(TEXTS, max_size=2), st.data())
def test_a_stop_is_refused_just_when_it_would_cut_an_allowed_item(tmp_path, items, stops, data):
    tokenizer = model(GPT2).tokenizer
    resolve = serving(tmp_path, Trie.from_strings(items, tokenizer)).resolve
    tokens = frozenset(data.draw(st.sets(st.sampled_from(tokenizer.encode("a\nb ab")), max_size=1)))
    for gone in [], data.draw(st.lists(st.sampled_from(items), max_size=len(items) - 1)), []:
        left = set(items) - set(gone)
        cuts = any(stop in item for stop in stops for item in left)
        cuts |= any(tokens & set(tokenizer.encode(item)) for item in left)
        request = TrieRequest("a", exclude=gone, stops=Stops(tuple(stops), tokens))
        if cuts:
            with refused("contradicts the trie"):
                resolve(request)
        else:
            assert len(resolve(request).trie) == len(left)


def test_a_special_token_can_cut_only_where_it_is_shown(tmp_path):
    resolve = serving(tmp_path, Trie.from_sequences([[64, 50_256, 65]])).resolve
    for stop, hides in ("ab", True), ("endoftext", False):
        with refused("would cut an item"):
            resolve(TrieRequest("a", stops=Stops((stop,), hides_special_tokens=hides)))
        assert resolve(TrieRequest("a", stops=Stops((stop,), hides_special_tokens=not hides)))
    with refused("at most 256 bytes"):
        resolve(TrieRequest("a", stops=Stops(("x" * 257,))))


def test_what_looks_like_an_argument_of_ours():
    keys = ["trie-include", "trieExclude", "TRIE", "trie_exlude", "guided_trie", "trie.include"]
    meant = ["trie_include", "trie_exclude", "trie", "trie_exclude", "trie", "trie_include"]
    assert list(map(meant_argument, keys)) == meant
    assert not any(map(meant_argument, ["tries", "retries", "tried", "TRIED", 3]))
