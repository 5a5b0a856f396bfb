"""Items inside JSON, and patterns in transformers."""

import json
from typing import Annotated

import pytest

from gen_plugins import Pattern, Trie
from tests.oracles import refused

pytestmark = pytest.mark.engine

ITEM = {"type": "string", "x-trie": "things"}
SIZES = ["S", "XL"]


def whole(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMA = whole(
    one={"$ref": "#/$defs/thing"},
    maybe={"type": ["string", "null"], "x-trie": "things"},
    rows={
        "type": "array",
        "minItems": 2,
        "maxItems": 2,
        "items": whole(
            sizes={
                "type": "array",
                "uniqueItems": True,
                "items": {"type": "string", "x-trie": "sizes"},
            },
            things={
                "type": "array",
                "uniqueItems": True,
                "minItems": 3,
                "items": {"$ref": "#/$defs/thing"},
            },
        ),
    },
    either={"anyOf": [ITEM, {"enum": ["Pa", "none"]}]},
) | {"$defs": {"thing": ITEM}}


def pattern_of(case, schema, **tries):
    tries = {"things": case.trie, "sizes": Trie.from_strings(SIZES, case.tokenizer)} | tries
    return Pattern.json(schema, case.tokenizer, tries=tries)


def test_a_field_allows_the_items_and_nothing_else(case):
    assert set(map(json.loads, case.all_answers(pattern_of(case, ITEM)))) == set(case.names)


def test_a_field_leaves_out_the_space_of_a_prefix(gpt2):
    trie = Trie.from_strings(gpt2.names, gpt2.tokenizer, prefix=["", " "])
    short = {"allOf": [ITEM], "maxLength": 5}
    for schema, names in (ITEM, gpt2.names), (short, ["Paris"]):
        pattern = pattern_of(gpt2, schema, things=trie.filter(include=names))
        assert set(map(json.loads, gpt2.all_answers(pattern))) == set(names)


def test_every_answer_validates(case):
    import jsonschema

    others, sizes = set(), set()
    for text, items in case.answers(pattern_of(case, SCHEMA), 40):
        jsonschema.validate(answer := json.loads(text), SCHEMA)
        listed = [item for row in answer["rows"] for item in (*row["sizes"], *row["things"])]
        fields = [answer["one"], answer["maybe"], *listed, answer["either"]]
        assert items == [field for field in fields if field not in (None, "Pa", "none")]
        others |= {answer["maybe"], answer["either"]}
        sizes.add(sum(len(row["sizes"]) for row in answer["rows"]))
    assert others >= {None, "none"} and others & set(case.names)
    assert max(sizes) > len(SIZES)  # Each array has the whole catalog to itself.


def test_an_array_of_distinct_items_holds_one_name_of_each_id(gpt2):
    trie = Trie.from_strings(["a", "b", "c", "b"], gpt2.tokenizer, item_ids=[7, 7, 8, 8])
    schema = {"type": "array", "items": ITEM, "uniqueItems": True, "minItems": 1}
    answers = gpt2.all_answers(pattern_of(gpt2, schema, things=trie))
    assert {"".join(json.loads(text)) for text in answers} == {*"abc", "ac", "ca", "bc", "cb"}


def test_a_pydantic_field_declares_its_trie_and_a_filter_holds(gpt2):
    from pydantic import BaseModel, Field, WithJsonSchema

    class Order(BaseModel):
        product: str | None = Field(json_schema_extra={"x-trie": "things"})
        more: set[Annotated[str, WithJsonSchema(ITEM)]]

    pattern = pattern_of(gpt2, Order, things=gpt2.trie.filter(exclude=gpt2.names[2:]))
    orders = [Order.model_validate_json(text) for text, _ in gpt2.answers(pattern, 30)]
    assert {order.product for order in orders} == {None, *gpt2.names[:2]}
    assert set.union(*(order.more for order in orders)) == set(gpt2.names[:2])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (ITEM | {"x-trie": "thongs"}, "unknown trie 'thongs'. There are: things, sizes"),
        (ITEM | {"type": "integer"}, 'must stand beside "type": "string"'),
        ({"type": "array", "x-trie": "things"}, "put it on the items"),
        (ITEM | {"maxLength": 3}, "drop maxLength"),
        (
            {"type": "array", "uniqueItems": True, "minItems": 11, "items": ITEM},
            "cannot be made of 10",
        ),
        (whole(a=ITEM, b={"type": "string", "not": ITEM}), "not at #/properties/b cannot"),
        (whole(**{"x-trie": {"type": "string"}}), "no field with x-trie"),
        (whole(a=ITEM, b={"type": "float"}), "type at #/properties/b is no JSON type"),
        (whole(a=ITEM, b={"type": "string", "pattern": "("}), "xgrammar refuses"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_schema_is_refused(gpt2, schema, message):
    with refused(message):
        pattern_of(gpt2, schema)


@pytest.mark.parametrize(
    "mode",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": True},
    ],
)
def test_the_processor_takes_a_pattern_in_every_mode(gpt2, mode):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor, search

    torch.manual_seed(0)
    model, draft = (GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)).eval() for _ in "ab")
    mode = mode | ({"assistant_model": draft} if "assistant_model" in mode else {})
    pattern = pattern_of(
        gpt2, whole(a=ITEM, b={"type": "array", "items": ITEM, "minItems": 2, "maxItems": 3})
    )
    processor = TrieLogitsProcessor.for_model(model, pattern)
    for prompt in '{"a": "Paris", "b": ["London"]} {"a', "Again":
        ids = torch.tensor([gpt2.tokenizer.encode(prompt).ids])
        rows = model.generate(
            ids, logits_processor=[processor], max_new_tokens=150, pad_token_id=50256, **mode
        )
        for row in rows[:, ids.shape[1] :]:
            answer = json.loads(gpt2.detok.decode(row.tolist(), skip_special_tokens=True))
            assert pattern.items(row) == [[name] for name in (answer["a"], *answer["b"])]
    for beams in lambda: search(model, pattern, ids), lambda: TrieBeamSearch(pattern):
        with refused("give the pattern to TrieLogitsProcessor"):
            beams()
