"""Lists and spans."""

import re

import pytest

from gen_plugins import Pattern, Trie
from gen_plugins.rows.encoder import Encoder
from tests.oracles import refused
from tests.text import families


@pytest.mark.parametrize("separator", [", ", ""])
def test_a_list_is_its_items_joined_and_reaches_them_all(case, separator):
    pattern = Pattern.list(case.trie, case.tokenizer, separator=separator, min_items=2, max_items=4)
    seen = set()
    for text, items in case.answers(pattern, 40):
        assert text == separator.join(items)
        assert 2 <= len(items) == len(set(items)) <= 4
        seen |= set(items)
    assert seen == set(case.names)


def test_a_distinct_list_may_use_up_the_catalog(case):
    pattern = Pattern.list(case.trie, case.tokenizer, min_items=len(case.names))
    for _, items in case.answers(pattern, 5):
        assert sorted(items) == sorted(case.names)


def test_two_names_of_one_id_are_one_item(gpt2):
    names = {"NYC": "n", "New York": "n", "Big Apple": "n", "Rome": "r", "Roma": "r", "Oslo": "o"}
    trie = Trie.from_strings(list(names), gpt2.tokenizer, item_ids=list(names.values()))
    for own, ids in (trie, "nor"), (trie.filter(exclude=["r"]), "no"):
        answers = list(gpt2.answers(Pattern.list(own, gpt2.tokenizer, min_items=len(ids)), 25))
        assert all(sorted(items) == list(ids) for _, items in answers)
        written = {name for text, _ in answers for name in text.split(", ")}
        assert written == {name for name in names if names[name] in ids}
        with refused(f"cannot be made of {len(ids)}"):
            Pattern.list(own, gpt2.tokenizer, min_items=len(ids) + 1)


@pytest.mark.parametrize("prefix", [" ", ["", " "]])
def test_a_list_leaves_out_the_space_of_a_prefix(case, prefix):
    names = ["Paris", "New York", "3 é", "😀"]
    pattern = Pattern.list(Trie.from_strings(names, case.tokenizer, prefix=prefix), case.tokenizer)
    answers = list(case.answers(pattern, 15))
    assert all(text == ", ".join(dict.fromkeys(items)) for text, items in answers)
    assert {item for _, items in answers for item in items} == set(names)


def test_a_list_may_repeat_or_be_empty_if_asked(gpt2):
    pattern = Pattern.list(gpt2.trie, gpt2.tokenizer, distinct=False, min_items=0)
    assert gpt2.takes(pattern, ["a", ",", " a", ",", " ", "a"]) and gpt2.takes(pattern, [])
    pattern = Pattern.list(gpt2.trie, gpt2.tokenizer)
    assert not gpt2.takes(pattern, ["a", ",", " a"]) and not gpt2.takes(pattern, ["a", ","])
    assert pattern.items(gpt2.encode(["Paris", ",", " Texas"])) == [["Paris, Texas"]]
    assert pattern.items(gpt2.encode(["a", ",", " ", "3"])) == [["a"]]
    with refused("token 1 of the answer"):
        pattern.items(gpt2.encode(["a", "b"]))


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ("<<", "<<"), ("a: ", None)])
def test_whatever_follows_a_mark_is_an_item(case, start, end):
    pattern, seen = Pattern.spans(case.trie, case.tokenizer, start=start, end=end), set()
    for text, items in case.answers(pattern, 50, case.encode([*start, *start, *(end or "")])):
        for item in items:
            _, text = text.split(start, 1)
            assert text.startswith(item + (end or ""))
            text = text[len(item + (end or "")) :]
        assert start not in text if end else (len(items), text) == (1, "")
        seen |= set(items)
    assert len(seen) > len(case.names) // 2


def test_a_mark_counts_however_it_is_tokenized(gpt2):
    pattern = Pattern.spans(gpt2.trie, gpt2.tokenizer)
    for mark in "[", " [", "([":
        assert gpt2.takes(pattern, ["In", mark, "Paris", "],", " and"])
        assert not gpt2.takes(pattern, ["In", mark, "London", "]"])
    assert gpt2.takes(pattern, ["[", "a", "][", "a", "]"])
    assert not gpt2.takes(pattern, ["[]"]) and not gpt2.takes(pattern, ["[", "Paris"])
    pattern = Pattern.spans(gpt2.trie, gpt2.tokenizer, start="Answer: ", end=None)
    assert gpt2.takes(pattern, ["An", "Answer", ":", " Paris"])
    assert gpt2.takes(pattern, ["An", "s", "wer", ":", " ", "Texas"])
    assert not gpt2.takes(pattern, ["Answer", ":", " London"]) and not gpt2.takes(pattern, ["No"])


@pytest.mark.parametrize(
    ("start", "end", "prompt", "good", "items", "bad"),
    [
        ("[", "]", "Go to [", ["Paris", "]", " or", " [", "a", "]"], ["Paris", "a"], ["London"]),
        ("[", "]", "Use [ to open:[", ["Paris", "]"], ["Paris"], []),
        ("[", "]", "Go to [Paris]", [" or", " London"], [], ["["]),
        ("[[", "]]", "Go to [", ["[", "Paris", "]]"], ["Paris"], ["[", "London"]),
        ("Answer: ", None, "Answer:", [" Paris"], ["Paris"], [" London"]),
        ("*", "*", "*a* or *", ["Paris", "*"], ["Paris"], ["London"]),
        ("*", "*", "Go to *a*", [" or", " London"], [], ["Paris", "*"]),
    ],
)
def test_a_prompt_may_end_in_the_start_mark(gpt2, start, end, prompt, good, items, bad):
    pattern = Pattern.spans(gpt2.trie, gpt2.tokenizer, start=start, end=end)
    prompt = Encoder(gpt2.tokenizer).encode([prompt]).values.tolist()
    assert gpt2.takes(pattern, good, prompt) and not gpt2.takes(pattern, bad, prompt)
    answer, ids = [*gpt2.encode(good), *gpt2.eos], [[item] for item in items]
    assert pattern.items(answer, prompt=prompt) == pattern.items(answer) == ids


def test_the_prompt_decides_whether_an_answer_begins_with_an_item(gpt2):
    pattern, answer = Pattern.spans(gpt2.trie, gpt2.tokenizer), gpt2.encode(["Paris", "]"])
    assert pattern.items(answer, prompt=gpt2.encode(["To"])) == []


def test_id_tokens_that_are_added_later_can_be_listed():
    tokenizer = families.rust(families.GPT2)
    Pattern.list(Trie.from_strings(["a"], tokenizer), tokenizer)
    tokenizer.add_special_tokens(["<a_1>", "<b_2>"])
    trie = Trie.from_strings(["<a_1><b_2>", "<b_2>"], tokenizer)
    tokens = [token for _, own in trie.items() for token in own]
    assert Pattern.list(trie, tokenizer, separator="").items(tokens) == [["<a_1><b_2>"], ["<b_2>"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_items": 11}, "a list of 11 distinct items cannot be made of 10"),
        ({"min_items": 3, "max_items": 2}, "over max_items"),
        ({"max_items": 1.5}, "must be an integer"),
        ({"separator": "x" * 65}, "limit of 64 bytes"),
        ({"separator": None}, "must be a string"),
    ],
)
def test_a_bad_list_is_refused(gpt2, options, message):
    with refused(re.escape(message), (ValueError, TypeError)):
        Pattern.list(gpt2.trie, gpt2.tokenizer, **options)
