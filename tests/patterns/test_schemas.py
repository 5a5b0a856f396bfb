"""A catalog field never holds a non-item: a schema is enforced or refused, in both engines."""

import json
import random
import re
from typing import Annotated, Literal

import pytest

from gen_plugins import GenPluginsError, Pattern, Trie
from gen_plugins.patterns import schemas
from gen_plugins.patterns.schema import regexes
from tests.oracles import refused
from tests.patterns.engines import InTransformers, InVllm, tokenizer, tries
from tests.patterns.schemas import (
    ITEM,
    NULL,
    OTHER,
    an_array,
    an_object,
    attacks,
    dump,
    generate,
    oracle,
)

pytestmark = pytest.mark.engine

STRING, INTEGER, P = {"type": "string"}, {"type": "integer"}, {"$ref": "#/$defs/P"}
DEFINED = {"$defs": {"P": ITEM}}
BOTH = an_object(a=ITEM, b=ITEM)
A, B = {"required": ["a"]}, {"required": ["b"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tries")


@pytest.fixture(params=[InTransformers, InVllm])
def masks_of(request, folder):
    return lambda schema: request.param(schema, folder)


def assert_only_valid_answers(masks, schema, rng, known=()):
    """Walks at random, and then from each answer towards a non-item in each of its places."""
    is_valid = oracle(schema)
    answers = sorted({masks.walk(rng) for _ in range(5)} - {None})
    for answer in (*answers, *known):
        assert is_valid(answer), (schema, answer)
        for attack in attacks(json.loads(answer)):
            assert is_valid(attack) or not masks.takes(attack), (schema, attack)
    return len(answers)


def test_a_generated_schema_is_enforced_or_refused(masks_of):
    answers, accepted = 0, 0
    for seed in range(200):
        schema = generate(rng := random.Random(seed))
        try:
            masks = masks_of(schema)
        except GenPluginsError as error:
            assert " at #" in str(error) or "cannot be made of" in str(error), schema
            continue
        accepted, answers = accepted + 1, answers + assert_only_valid_answers(masks, schema, rng)
    assert accepted > 140 and answers > 2 * accepted


def tagged(tag, value):
    return an_object("a", k={"const": tag, "default": tag}, a=value)


# A schema, answers that it must allow, and answers that it must not.
ENFORCED = {
    "Zod's optional": (
        an_object(a={"anyOf": [{"not": {}}, ITEM]}, b={"not": {}}),
        ['{"a": "saw"}', "{}"],
        ['{"a": "zz"}', '{"b": 1}'],
    ),
    "a reference in allOf": (
        an_object(a=P, b={"allOf": [P, {"description": "x"}]}) | DEFINED,
        ['{"b": "awl"}'],
        ['{"b": "zz"}'],
    ),
    "an open object": (
        an_object(é=ITEM, a=ITEM) | {"additionalProperties": True},
        ['{"é": "saw", "è": "zz", "éa": 1, "": 2}'],
        ['{"é": "zz"}', '{"\\u0061": "zz"}', '{"a": "saw", "a": "zz"}'],
    ),
    "uniqueItems beside a union": (
        an_object(a={"anyOf": [an_array(ITEM), NULL], "uniqueItems": True}),
        ['{"a": ["saw", "awl"]}', '{"a": null}'],
        ['{"a": ["saw", "saw"]}'],
    ),
    "a string with a length": (
        an_object(a=ITEM, b=STRING | {"maxLength": 3}),
        ['{"b": "é z"}'],
        ['{"b": "\x01"}', '{"b": "\t"}', '{"b": "long"}'],
    ),
    "a pattern that could close its string": (
        an_object(a=ITEM, b=STRING | {"pattern": "^[^é]*$"}, c=STRING | {"pattern": '^"(ab*)?$'}),
        ['{"a": "saw", "b": "x", "c": "\\"ab"}'],
        ['{"a": "saw", "b": "", "a": "zz"}', '{"c": """}', '{"c": "\\"b"}'],
    ),
    "items as keys": (
        {"type": "object", "propertyNames": {"x-trie": "p"}, "additionalProperties": INTEGER},
        ['{"awl": 1, "saw": 2}'],
        ['{"zz": 1}'],
    ),
    "anyOf of required": (
        BOTH | {"anyOf": [A, B]},
        ['{"b": "saw"}', '{"a": "saw", "b": "saw"}'],
        ["{}"],
    ),
    "oneOf of required": (BOTH | {"oneOf": [A, B]}, ['{"b": "saw"}'], ['{"a": "saw", "b": "saw"}']),
    "a dependency": (
        BOTH | {"dependentRequired": {"a": ["b"]}},
        ['{"b": "saw"}'],
        ['{"a": "saw"}'],
    ),
    "a condition": (
        an_object("k", k={"enum": ["x", "y"]}, a=STRING)
        | {"if": {"properties": {"k": {"const": "x"}}}, "then": {"properties": {"a": ITEM}}},
        ['{"k": "x", "a": "saw"}', '{"k": "y", "a": "zz"}'],
        ['{"k": "x", "a": "zz"}'],
    ),
    "tags with defaults": (
        {"oneOf": [tagged("x", ITEM), tagged("y", STRING)]},
        ['{"k": "x", "a": "saw"}', '{"k": "y", "a": "zz"}'],
        ['{"k": "x", "a": "zz"}', '{"a": "saw"}'],
    ),
    "OpenAPI": (
        {
            "allOf": [{"$ref": "#/components/schemas/Base"}, an_object("n", n=INTEGER)],
            "components": {"schemas": {"Base": an_object("a", a=ITEM | {"nullable": True})}},
        },
        ['{"a": null, "n": 1}', '{"a": "saw", "n": 1}'],
        ['{"a": "zz", "n": 1}', '{"n": 1}'],
    ),
    "references by anchor, id and place": (
        an_object(
            a={"anyOf": [ITEM | {"$anchor": "item"}]},
            b={"$ref": "#item"},
            c={"$ref": "#/properties/a/anyOf/0"},
            d={"$ref": "other"},
        )
        | {"$id": "https://example.com/order", "$defs": {"o": OTHER | {"$id": "other"}}},
        ['{"b": "saw", "c": "awl", "d": "rake"}'],
        ['{"b": "zz"}', '{"c": "zz"}', '{"d": "saw"}'],
    ),
    "ids of draft 4": (
        an_object(a={"$ref": "#item"}, b={"$ref": "other"})
        | {"$schema": "http://json-schema.org/draft-04/schema#", "id": "https://example.com/order"}
        | {"definitions": {"p": ITEM | {"id": "#item"}, "q": OTHER | {"id": "other"}}},
        ['{"a": "saw", "b": "rake"}'],
        ['{"a": "zz"}', '{"b": "zz"}'],
    ),
    "a reference to a dynamic anchor": (
        an_object(a={"$ref": "#item"}) | {"$defs": {"P": ITEM | {"$dynamicAnchor": "item"}}},
        ['{"a": "saw"}'],
        ['{"a": "zz"}'],
    ),
    "a pointer from inside an $id": (
        an_object(a={"$ref": "inner"})
        | {"$defs": {"P": ITEM, "I": an_array(P) | {"$id": "inner", "$defs": {"P": OTHER}}}},
        ['{"a": ["rake"]}'],
        ['{"a": ["saw"]}'],
    ),
    "a tuple of draft 7": (
        {"$schema": "http://json-schema.org/draft-07/schema#"}
        | an_array([ITEM, INTEGER], additionalItems=OTHER),
        ['["saw", 1, "rake"]'],
        ['["saw", 1, "saw"]'],
    ),
    "a required key that is not declared": (
        {"type": "object", "additionalProperties": ITEM} | A,
        ['{"a": "saw", "b": "awl"}'],
        ["{}", '{"a": "zz"}'],
    ),
    "patterns for keys": (
        {"patternProperties": {"^[a-z]+$": ITEM, "^[0-9]+$": STRING}},
        ['{"a": "saw", "1": "zz"}'],
        ['{"a": "zz"}'],
    ),
    "a bound that every item meets": (P | {"maxLength": 3} | DEFINED, ['"saw"'], ['"zz"']),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_a_schema_that_people_write_is_enforced(masks_of, name):
    schema, good, bad = ENFORCED[name]
    masks = masks_of(schema)
    assert [text for text in good + bad if masks.takes(text)] == good
    assert_only_valid_answers(masks, schema, random.Random(0), good)


def test_pydantic_s_models_are_enforced(masks_of):
    from pydantic import BaseModel, ConfigDict, Field

    item = Annotated[str, Field(json_schema_extra={"x-trie": "p"})]

    class Tool(BaseModel):
        kind: Literal["tool"] = "tool"
        name: item

    class Note(BaseModel):
        kind: Literal["note"] = "note"
        name: str

    class Order(BaseModel):
        model_config = ConfigDict(extra="allow")
        counts: dict[item, int]
        line: Annotated[Tool | Note, Field(discriminator="kind")]
        spares: set[item] | None = None
        more: "Order | None" = None

    schema, line = Order.model_json_schema(), '"line": {"kind": "tool", "name": "awl"}'
    good = f'{{"counts": {{"saw": 2}}, {line}, "spares": ["saw"], "x": 1}}'
    masks = masks_of(schema)
    assert masks.takes(good)
    assert_only_valid_answers(masks, schema, random.Random(0), [good])


def test_what_cannot_bear_on_a_catalog_field_is_left_alone(masks_of):
    loose = an_object(
        s={"type": "string", "pattern": "^(?!x).$", "not": {"const": "y"}},
        n={"oneOf": [INTEGER, {"type": "number"}]},
        e={"type": "string", "ref": "Name", "x-meta": {"$ref": "other.json"}},
        o={"type": "object", "if": A, "then": B, "required": True},
    )
    noted = ITEM | {"deprecated": True, "examples": ["zz"], "x-order": 1, "readOnly": False}
    masks = masks_of({"anyOf": [an_object("a", a=noted, b=loose), loose], "discriminator": {}})
    assert masks.takes('{"a": "saw", "b": {"n": 1}}') and not masks.takes('{"a": "zz"}')


def test_only_vllm_refuses_a_keyword_that_it_would_not_give_to_xgrammar(folder):
    schema = an_object(a=ITEM, b={"type": "number", "multipleOf": 0.5})
    assert InTransformers(schema).takes('{"a": "saw", "b": 1.5}')
    with refused("cannot enforce multipleOf at #/properties/b"):
        InVllm(schema, folder)


FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": BOTH}}
CHAIN = {f"d{n}": an_object("a", a={"$ref": f"#/$defs/d{n + 1}"}) for n in range(2000)}
SHORT = STRING | {"pattern": "^a+$", "maxLength": 2}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (an_object(a=an_array(ITEM, contains={"const": "saw"})), "contains at #/properties/a"),
        (an_array(BOTH, uniqueItems=True), "uniqueItems at #"),
        (an_array({"anyOf": [ITEM, INTEGER]}, uniqueItems=True), "uniqueItems at #"),
        (P | {"not": {"const": "saw"}} | DEFINED, "not at #"),
        (an_object(a=P | {"pattern": "^s"}) | DEFINED, "pattern at #/properties/a"),
        ({"oneOf": [ITEM, STRING]}, "oneOf at #"),
        ({"anyOf": [ITEM, SHORT]}, "maxLength at #/anyOf/1"),
        ({"anyOf": [BOTH, an_object(a=SHORT)]}, "maxLength at #/anyOf/1/properties/a"),
        ({"anyOf": [ITEM, {"$ref": "other.json"}]}, "$ref at #/anyOf/1"),
        ({"anyOf": [ITEM, {"extends": {}}]}, "extends at #/anyOf/1"),
        (an_object(a=ITEM, b={"pattern": "[" * 10_001}), "is over 10,000 characters long"),
        ({"patternProperties": {"^a": ITEM, "b$": STRING}}, "patternProperties at #"),
        ({"propertyNames": ITEM, "minProperties": 2}, "minProperties at #"),
        (BOTH | {"propertys": {"c": ITEM}}, "x-trie at #/propertys/c stands where no answer"),
        (BOTH | {"required": ["c"], "additionalProperties": False}, "no value satisfies"),
        (an_object(a=ITEM, b={"$ref": "#/$defs/Q"}), "$ref at #/properties/b points at nothing"),
        (an_array(ITEM, maxItems="2"), "maxItems at # cannot be '2'"),
        (an_object(a=ITEM, b=[]), "properties at # needs a schema"),
        (FORMAT, 'pass its ["json_schema"]["schema"]'),
        (FORMAT["json_schema"], 'pass its ["schema"]'),
        ({"type": "function", "function": {"parameters": BOTH}}, '["function"]["parameters"]'),
        ({"name": "n", "input_schema": BOTH}, 'pass its ["input_schema"]'),
        (an_object(a=ITEM, b={"enum": ['"' * 100_001]}), "enum at #/properties/b has a string"),
        ({"enum": ["x" * 2_000_000]}, "2,000,000 characters, and the limit is 100,000"),
        (an_object(a=ITEM, b={"const": ["x" * 100_001]}), "the limit is 100,000"),
        (
            BOTH
            | {"allOf": [{"anyOf": [{"required": [f"{c}{n}"]} for c in "xy"]} for n in range(40)]},
            "allOf at #",
        ),
        ({"$ref": "#/$defs/d0", "$defs": CHAIN | {"d2000": ITEM}}, "nested too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_keyword_and_its_path(masks_of, schema, message):
    with refused(re.escape(message), (ValueError, TypeError)):
        masks_of(schema)


@pytest.mark.parametrize(
    "field",
    [
        *({"$ref": to} for to in ("$defs/P", "#$defs/P", "#P", "P", "#/$defs", "a.json#/$defs/P")),
        *({"$ref": to} for to in ("#/$defs/P/type", "#/required/x", "http://[", "#old", 7)),
        *({key: "#/$defs/P"} for key in ("$dynamicRef", "$recursiveRef", "$Ref", "$refs", "ref")),
    ],
    ids=json.dumps,
)
def test_a_reference_that_we_cannot_follow_is_refused_anywhere(masks_of, field):
    defined = {"$defs": {"P": ITEM | {"id": "#old"}}}
    for place, schema in ("b", field), ("b/then/items", {"if": {}, "then": an_array(field)}):
        with refused(
            re.escape(f"{next(iter(field))} at #/properties/{place} "), (ValueError, TypeError)
        ):
            masks_of(an_object(a=P, b=schema) | defined)


@pytest.mark.parametrize("key", ["x_trie", "xTrie", "X-Trie", "x-tries", "trie", "x\u2011trie"])
def test_a_misspelled_keyword_is_refused(key):
    for schema in an_object(a={key: "p"}), an_object(a={key: "p"}, b=ITEM):
        assert schemas.needs_rewrite(json.dumps(schema))
        with refused(f"{key} at #/properties/a: did you mean x-trie"):
            InTransformers(schema)
    assert not schemas.needs_rewrite(json.dumps(an_object(key, **{key: STRING})))
    assert InTransformers(an_object(**{key: ITEM})).takes(dump({key: "saw"}))


def many(count, make):
    return {f"f{n}": make(n) for n in range(count)}


CROSSED = {c: {"anyOf": [{"pattern": f"^i|{c}{n}"} for n in range(20)]} for c in "AB"}
DOUBLING = many(40, lambda n: {"anyOf": [{"$ref": f"#/$defs/f{n + 1}"} for _ in "ab"]})


@pytest.mark.parametrize(
    "schema",
    [
        an_object(**many(20, lambda _: {"allOf": [P, *({"$ref": f"#/$defs/{c}"} for c in "AB")]}))
        | {"$defs": CROSSED | {"P": ITEM}},
        {"$ref": "#/$defs/f0", "$defs": DOUBLING | {"f40": ITEM}},
        an_array(ITEM, prefixItems=[True] * 20_000),
    ],
    ids=["crossed patterns", "doubling unions", "a long tuple"],
)
def test_rewriting_stops_at_its_budget(schema):
    trie = Trie.from_strings([f"item {n}" for n in range(9000)], tokenizer())
    with refused("too intricate: rewriting it would take over 2"):
        Pattern.json(schema, tokenizer(), tries={"p": trie})


@pytest.mark.parametrize(
    "schema",
    [
        an_object(a=ITEM, **many(20, lambda n: STRING | {"pattern": f"^.{{1,99}}{n}$"})),
        an_object(a=ITEM, b={"pattern": "^[0-9]{1,10000}$"}),
        an_object(a=ITEM, **many(1500, lambda _: NULL)),
        an_object(a=ITEM, **many(300, lambda _: NULL)) | {"maxProperties": 150},
        an_object(a=ITEM, **many(6, lambda n: {"const": str(n) * 60_000})),
    ],
    ids=["patterns", "a long repeat", "optional keys", "counted keys", "long constants"],
)
def test_a_schema_that_xgrammar_would_take_long_over_is_refused(schema):
    with refused("too intricate: compiling it would take over 10 s"):
        InTransformers(schema)


def test_open_objects_fit_the_budget_and_keep_their_keys_apart():
    inner = many(60, lambda n: an_object(**{f"{n}" * 30: ITEM}) | {"additionalProperties": True})
    schema = an_object(**{"7 of many": ITEM}, **inner)
    masks = InTransformers(schema | {"additionalProperties": True})
    assert masks.takes('{"7 of many": "saw", "x": 1}') and not masks.takes('{"7 of many": "zz"}')


def test_a_long_description_is_not_limited(masks_of):
    assert masks_of(ITEM | {"description": "x" * 200_000}).takes('"saw"')


def test_a_keyword_is_not_trusted_on_a_sample_of_a_large_catalog(monkeypatch):
    monkeypatch.setattr(schemas, "MAX_ITEMS_READ", 2)
    trie = Trie.from_strings(["a", "b", "c", "too long"], tokenizer())
    with refused("maxLength at #"):
        Pattern.json(P | {"maxLength": 3} | DEFINED, tokenizer(), tries={"p": trie})


@pytest.mark.parametrize(
    ("style", "good", "bad"),
    [
        ("json", '{"a": "saw"}', ['{"a": "zz"}', '{"a": "saw", "\\u0061": "zz"}']),
        (
            "qwen_xml",
            "<parameter=a>saw</parameter>",
            [
                "<parameter=a>zz</parameter>",
                "<parameter=a>saw</parameter><parameter=a>z</parameter>",
            ],
        ),
    ],
)
def test_a_schema_inside_a_structural_tag_is_enforced(folder, style, good, bad):
    schema = an_object(a={"anyOf": [{"not": {}}, P]}) | {"additionalProperties": True} | DEFINED
    inner = {"type": "json_schema", "json_schema": schema, "style": style}
    masks = InVllm(json.dumps({"type": "structural_tag", "format": inner}), folder, is_tag=True)
    assert [text for text in [good, *bad] if masks.takes(text)] == [good]


def test_patterns_are_called_disjoint_only_if_no_text_matches_both():
    rng, atoms = (
        random.Random(0),
        ["a", "b", "[ab]", "[^a]", ".", "a?", "b*", "(a|b)", "|", "a{0,1}"],
    )
    texts = ["", *(x + y + z for x in "abc" for y in ["", *"abc"] for z in ["", *"abc"])]
    proved = 0
    for _ in range(3000):
        pair = [
            rng.choice(["^", "^", ""]) + "".join(rng.choices(atoms, k=2)) + rng.choice(["$", ""])
            for _ in "12"
        ]
        if regexes.are_disjoint(*pair):
            proved += 1
            assert not any(all(re.search(each, text) for each in pair) for text in texts), pair
    assert proved > 50


def test_a_pattern_that_backtracks_cannot_stall_the_check():
    schema = an_object(**{"a" * 60 + "!": ITEM}) | {"patternProperties": {"^(a+)+$": NULL}}
    Pattern.json(schema, tokenizer(), tries=tries())


def test_a_listed_decimal_is_a_multiple_as_it_is_written(masks_of):
    listed = {"enum": [0.5, 0.55], "multipleOf": 0.1}
    masks = masks_of(an_object(a=ITEM, b=listed) | B)
    assert {json.loads(masks.walk(random.Random(seed)))["b"] for seed in range(5)} == {0.5}
