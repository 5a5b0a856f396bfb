"""Odd catalog files, each with many sets of options. It imports nothing of the package, so that
any release can be run over it."""
# ruff: noqa: E501

import csv
import io
import json

CELLS = [
    "nail¦vise¦saw", "Smith,John¦Doe,Jane", "10,000 Maniacs¦2,000 Light Years", "0¦otter¦seal",
    "0¦1¦2", "007¦12", "a\t1¦b\t2", '"nail"¦"vise"', "sku,title¦B01,nail¦B02,vise", "nail;2¦vise;3",
    '{"name": "get_time"}¦{"name": "get_date"}', "{'id': 17, 'title': 'nail'}", '["a", "b"]¦["b"]',
    '[17, "nail"]¦[18, "vise"]', "['a', 'b']¦['b']", "[1, 2]¦[3, 4]", "[1]¦[2]", "(1)¦(2)¦None",
    "[1.0, 2.0]¦[3.0, 4.0]", '["1", "2"]¦["3", "4"]', "[[1, 2]]¦[[3, 4]]", "[[1, 2], [3, 4]]",
    "[0.5, 0.25]¦[1.5, 2]", "[-1, 1]¦[-5, -3]", "(3, -4)¦(5, -7)", "[3, -1]¦[4, -1]", "{1,2}¦{3,4}",
    "[np.int64(1), np.int64(2)]", "tensor([1, 2])¦tensor([3, 4])", "[1 2 ... 8 9]", "[1. 2.]¦[3. 4.]",
    "1 2¦3 4", "1-2¦3-5¦None", "1-2¦3-5¦6+", "codes¦3 4¦4 1", "3,2,-1¦4,1,-1", "1.0 2.0¦3.0 4.0",
    "1.0¦2.0", "1.5¦2.5", "-5¦+3", "1 2 nan¦3 4 nan", "NULL¦None¦NA", "NULL¦nail", "\\N¦nail",
    "<s_0_1><s_1_2>¦<s_0_3>", "<s_0_1>¦<s_0_2>¦a", "<s_0_1>¦<s_0_2>¦NULL", "<s_0_1> a¦<s_0_2> b",
    "<s_0_1>-<s_1_2>", "<s_0_1> - <s_1_2>", "<s_0_1><s_1_2>,<s_0_3>", "['<s_0_1>', '<s_1_2>']",
    "['<s_0_1>', None]", '["<s_0_1><s_1_2>", "<s_0_3><s_1_4>"]', "{<s_0_1>,<s_1_2>}", "a b¦b a",
    "( a , b )¦[ , ]", "[<b>new</b>]¦[<i>old</i>]", "<b>nail</b>¦<i>vise</i>", "17 <s_0_1>¦18 <s_0_2>",
    "[Live] Heat¦('Tis the season)", "[\"Heroes\"]¦['Til Tuesday]", "1::Dusk::Drama¦2::Heat::Crime",
    "title¦nail¦vise", "nail¦¦vise", '9" nail¦a\\"b',
]  # fmt: skip
HOLDERS = [
    ("a.txt", "\n".join, {}),
    ("a.csv", lambda cells: _table([["item"], *zip(cells)]), {"column": "item"}),
    ("a.tsv", lambda cells: _table(enumerate(cells, 17), "\t"), {"id_column": 1}),
    ("a.json", json.dumps, {}),
    ("a.json", lambda cells: json.dumps({"items": cells}), {}),
    ("a.json", lambda cells: json.dumps(dict(enumerate(cells))), {}),
    ("a.json", lambda cells: json.dumps({cell: n for n, cell in enumerate(cells)}), {}),
]
KINDS = [{}, {"tokenizer": None}, {"kind": "tokens"}, {"kind": "ids", "skip_empty": True}]

TABLES = [
    "id,title¦1,nail¦2,vise", "1,nail¦2,vise", "nail,1¦vise,2", "fruit,count¦fig,3¦kiwi,4",
    "apple,¦banana,¦cherry,red¦fig,3¦kiwi,4¦plum,5", "Report,¦fruit,count¦fig,3¦kiwi,4",
    "Shop,¦Today,¦,¦fruit,count¦fig,3¦kiwi,4", "Shop¦¦id,title¦1,nail¦id,title¦2,vise", "0¦otter¦seal",
    ",0¦0,otter¦1,seal", "ref,0¦B01,nail¦B02,vise", "0,1¦5,6¦7,8", "0,1,2¦5,6,7", "sku,1,x¦a,b,c",
    "name,2020.0¦nail,1¦vise,2", "nail,1.0¦vise,2.0", "fruit,cost¦fig,1.0¦kiwi,2.0", "id;title¦1;a,b",
    "id,title¦1.0,nail¦2.0,vise", "id,title¦1.0,nail¦2,vise", "id,title¦1,nail¦NA,vise",
    "id,title¦US,nail¦NA,vise", "id,title¦1,nail¦,Tools", "id,title¦1,\\N¦2,vise", "id,title¦\\N,nail",
    "id,title¦1.5e+10,nail", 'id,title¦1,"9\\" nail"', 'id\ttitle¦1\t"Heroes" live', "1\x01nail¦2\x01vise",
    'id,title¦1,"C:\\"¦2,"a\\\\b"', "sep=;¦id;title¦1;nail", "id,title,¦1,nail,¦2,vise,",
    '{"a": 1}\t5¦{"a": 2}\t6', '{"id": 1, "title": "nail"}¦{"id": 2, "title": "vise"}',
    '[[17, "nail"], [18, "vise"]]', "B01,\"['a', 'b']\"¦B02,\"['b']\"", 'B01,"[1.0, 2.0]"¦B02,"[3.0, 4.0]"',
]  # fmt: skip
OBJECTS = [
    '{"Paris": "Q90", "NYC": ["Q60", "Q61"]}', '{"source": "x", "cities": ["Paris", "Rome"]}',
    '{"version": 2, "items": ["nail"]}', '{"items": ["1984", "Dune"]}', '{"data": [1, 2, 3]}',
    '{"name": 0, "a": [1, 2]}', '{"count": 2, "a": [1], "b": [2]}', '{"versions": ["1.0", "2.0"]}',
    '{"version": 2, "a": ["x"], "b": ["y"]}', '{"version": 2, "codes": ["<s_0_1>", "<s_0_2>"]}',
    '{"a": ["<s_0_1>", "<s_0_2>"]}', '{"0": ["n01", "otter"], "1": ["n02", "seal"]}',
    '{"0": ["n01", "otter"], "1": ["n02", "seal"], "2": ["n03", "eel"]}', '{"1984": 0, "Dune": 1}',
    '{"1": ["a", "b", "c"], "2": ["d", "e", "f"]}', '{"nail": ["B01", "B02"], "vise": ["B03", "B04"]}',
    '{"5": 7, "NEW": 8}', '{"1": "nail", "NEW": 1984}', '{"1.0": "nail"}', '{"B01": "nail"}',
    '{"a": {"0": "x", "1": "y"}, "b": {"0": "z", "1": "w"}}', '{"3,200": [17, 18], "1,2": []}',
    '{"id": {"0": 17}, "title": {"0": "nail"}}', '{"id": [17], "title": ["nail"], "version": 1}',
    '{"17": {"id": 3, "title": "nail"}}', '{"rows": [{"id": 1, "title": "nail"}], "more": true}',
    '{"columns": ["id", "title"], "index": [0], "data": [[17, "nail"]]}', '[["1.0", "2.0"]]',
    '[{"id": 1, "title": "nail", "price": NaN}, {"id": 2, "title": "vise"}]', "[[1.0, 2.0], [3, 4]]",
    '[{"id": 18446744073709551615, "title": "nail", "note": "\\ud83d"}]', '[[17, "nail"], [18, "vise"]]',
    '{"items": ["a"], "items": ["b"]}', '{"a": [1, 2], "b": [3, 4]}', '[1984, "Dune"]',
]  # fmt: skip
COLUMNS = [
    {}, {"column": 1}, {"column": "1"}, {"column": "2"}, {"id_column": 1}, {"id_column": 2},
    {"column": "title"}, {"id_column": "id"}, {"column": "key"}, {"column": ["1", "2"]},
    {"column": "1", "id_column": "3"}, {"column": 1, "header": True}, {"kind": "ids"},
]  # fmt: skip


def _table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def groups():
    """`{label: cases}`, where a case is a file's name, its content and the options."""
    found = {}
    for label in CELLS:
        files = [(name, write(label.split("¦")), own) for name, write, own in HOLDERS]
        found[f"cells {label}"] = [
            (n, text, own | kind) for n, text, own in files for kind in KINDS
        ]
    for label in TABLES:
        text = label.replace("¦", "\n")
        found[f"table {label}"] = [(n, text, own) for n in ("a.csv", "a.txt") for own in COLUMNS]
    for label in OBJECTS:
        found[f"json {label}"] = [("a.json", label, own) for own in COLUMNS]
    return found
