"""Generated schemas, the oracle that judges their answers, and answers that try to slip through."""

import json

CATALOGS = {"p": ["saw", "awl"], "q": ["rake", 'a "b"', "é"]}
ITEM, OTHER = ({"type": "string", "x-trie": name} for name in CATALOGS)
NULL = {"type": "null"}
NAMES = ["a", "b", "ab", "é", 'q"', "漢😀"]
STRANGER = "zz"

# Each is enforced in full, so that the oracle can judge the whole answer.
PLAIN = [
    NULL,
    True,
    {},
    {"type": "boolean"},
    {"type": "integer"},
    {"type": "integer", "exclusiveMinimum": 0.5, "maximum": 3},
    {"type": "number", "minimum": 2, "exclusiveMaximum": 9},
    {"type": "string"},
    {"type": "string", "maxLength": 2},
    {"type": "string", "minLength": 1},
    {"type": ["string", "integer"], "enum": ["saw", "no", 1, None]},
    {"const": "none"},
    {"enum": [1, True, [1], {"a": 1}]},
    {"type": "string", "pattern": "^[^é]{1,12}$"},
    {"type": "string", "pattern": '^#["]\\t?\\\\.$'},
    {"type": "string", "pattern": "^[ -é]+$"},
    {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
    {"anyOf": [{"not": {}}, {"type": "integer"}]},
    {"allOf": [{"type": "string"}, {"enum": ["x", "y"]}]},
]
ANNOTATIONS = [
    {"title": "T"},
    {"default": {"x-trie": 1}},
    {"x-vendor": {"not": 1}},
    {"$comment": ""},
]


def an_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def an_array(items, **more):
    return {"type": "array", "items": items} | more


def generate(rng):
    """A schema with a catalog field, in the forms that generators and people write."""
    definitions = {"P": ITEM}

    def some(options, most=2):
        return rng.sample(options, rng.randint(1, min(most, len(options))))

    def referred(schema):
        definitions[name := f"a/{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name.replace('/', '~1')}"}

    def member(depth):
        return field(depth) if rng.random() < 0.6 else rng.choice(PLAIN)

    def array(depth):
        schema = an_array(field(depth))
        options = [
            {"minItems": rng.randint(0, 2)},
            {"maxItems": rng.randint(1, 3)},
            {"uniqueItems": True},
            {"prefixItems": [member(depth)]},
            {"prefixItems": [schema["items"], member(0)], "items": False},
            {"contains": {"type": "string"}, "minItems": 1},
            {"unevaluatedItems": False},
        ]
        return with_keywords(schema, some(options), depth)

    def record(depth):
        first, *others = names = some(NAMES, 3)
        properties = {first: field(depth)} | {name: member(depth) for name in others}
        schema = an_object(*(name for name in names if rng.random() < 0.5), **properties)
        needs = [{"required": [name]} for name in some(names)]
        options = [
            {"additionalProperties": True},
            {"additionalProperties": False},
            {"additionalProperties": member(0)},
            {"unevaluatedProperties": member(0)},
            {"patternProperties": {rng.choice(["^a", "^x.$"]): member(0)}},
            {"propertyNames": rng.choice([{"maxLength": 1}, {"enum": [*names, "c"]}])},
            {"minProperties": 1},
            {"maxProperties": rng.randint(1, 2)},
            {"anyOf": needs},
            {"oneOf": needs},
            {"not": needs[0]},
            {"required": [rng.choice(NAMES)]},
            {"dependentRequired": {first: [names[-1]]}},
            {"dependentSchemas": {names[-1]: {"properties": {first: field(0)}}}},
            {"if": needs[0], "then": needs[-1], "else": {"properties": {first: ITEM}}},
            {"if": {"properties": {names[-1]: {"const": "none"}}}, "then": needs[0]},
            {"allOf": [an_object(**{rng.choice(NAMES): field(0)})]},
        ]
        return with_keywords(schema, some(options), depth)

    def with_keywords(schema, groups, depth):
        """The keywords stand in the schema, or beside a union or a reference that holds it."""
        more = {name: value for group in groups for name, value in group.items()}
        forms = [schema, schema, {"anyOf": [schema, NULL]}, referred(schema)]
        return rng.choice(forms) | more if rng.random() < 0.8 else {"allOf": [schema, more]}

    def tagged(depth):
        required = rng.choice([["k", "a"], ["a"]])
        branches = [
            an_object(*required, k={"const": tag}, a=make(depth))
            for tag, make in (("x", field), ("y", member))
        ]
        return {rng.choice(["anyOf", "oneOf"]): list(map(referred, branches))}

    def field(depth):
        leaves = [
            lambda: ITEM,
            lambda: OTHER,
            lambda: {"$ref": "#/$defs/P"},
            lambda: {"$ref": "#/$defs/P", "maxLength": rng.choice([2, 9])},
            lambda: ITEM | {"type": ["string", "null"]},
            lambda: ITEM | {"nullable": True},
            lambda: {"anyOf": [{"type": "string"}, NULL], "x-trie": "p"},
        ]
        inner = depth - 1
        forms = [
            lambda: array(inner),
            lambda: record(inner),
            lambda: record(inner),
            lambda: tagged(inner),
            lambda: {"anyOf": [{"not": {}}, field(inner)]},
            lambda: {"allOf": [referred(field(inner)), rng.choice(ANNOTATIONS)]},
            lambda: {"allOf": [referred(field(inner))], "nullable": True},
            lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [field(inner), member(inner)]},
            lambda: {"anyOf": [field(inner), {"not": {"type": ["string", "array", "object"]}}]},
            lambda: {"type": "object", "additionalProperties": field(inner)},
            lambda: {"propertyNames": {"x-trie": "p"}, "additionalProperties": member(inner)},
            lambda: {"patternProperties": {p: field(inner) for p in some(["^a.$", "^b", "a$"])}},
            lambda: an_object(a=field(inner), b={"$ref": "#"}),
        ]
        return rng.choice(forms if depth else leaves)() | rng.choice([{}, {}, *ANNOTATIONS])

    return field(rng.randint(1, 2)) | {"$defs": definitions}


def oracle(schema, catalogs=CATALOGS):
    """Tells whether an answer's text is valid, reading `x-trie` as an `enum` of the items."""
    import jsonschema

    def standard(node):
        if not isinstance(name := node.get("x-trie"), str):
            name = None
        if name:
            node = node | {"enum": [*catalogs[name], None]}
        if node.get("nullable") is True:
            kept = {key: node[key] for key in ("$defs", "definitions") if key in node}
            node = {"anyOf": [node | {"nullable": False}, NULL]} | kept
        return node

    standardized = json.loads(json.dumps(schema), object_hook=standard)
    kind = jsonschema.validators.validator_for(standardized, jsonschema.Draft202012Validator)
    validator = kind(standardized)

    def is_valid(text):
        try:
            return validator.is_valid(json.loads(text))
        except ValueError:
            return False

    return is_valid


def attacks(value):
    """Texts that differ from a value in one place, each of which tries to get a non-item in."""
    stranger = json.dumps(STRANGER)
    yield stranger
    if isinstance(value, str):
        yield from ('"\x01"', '"\t"', '"\\"', '"a"a"', dump(value + "z"), '"rake"', '"saw"')
    elif isinstance(value, list):
        entries = list(map(dump, value))
        for more in stranger, *entries[:1]:
            yield f"[{', '.join([*entries, more])}]"
        for at, entry in enumerate(value):
            for attack in attacks(entry):
                yield f"[{', '.join([*entries[:at], attack, *entries[at + 1 :]])}]"
    elif isinstance(value, dict):
        pairs = [f"{dump(key)}: {dump(each)}" for key, each in value.items()]
        for name in *NAMES, "k", STRANGER:
            escaped = "".join(f"\\u{ord(c):04x}" if ord(c) < 0xFFFF else c for c in name)
            for key in dump(name), f'"{escaped}"':
                yield f"{{{', '.join([*pairs, f'{key}: {stranger}'])}}}"
        for at, (key, each) in enumerate(value.items()):
            yield f"{{{', '.join(pairs[:at] + pairs[at + 1 :])}}}"
            for attack in attacks(each):
                yield f"{{{', '.join([*pairs[:at], f'{dump(key)}: {attack}', *pairs[at + 1 :]])}}}"


def dump(value):
    return json.dumps(value, ensure_ascii=False)
