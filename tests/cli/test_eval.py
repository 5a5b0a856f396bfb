"""`gen-plugins eval`, on a tiny model."""

import json
import math
import shutil
from copy import copy

import pandas as pd
import pytest

from gen_plugins import Trie

pytestmark = pytest.mark.engine

PROMPTS = [[40 + n, 50, 60 + n] for n in range(6)]


def items_of(hits):
    return list(dict.fromkeys(item for hit in hits for item in hit.items))


def evaluated(shop, lines, *flags):
    """The command's result, its counts, and its rows by search and k."""
    result = shop.run("eval", *shop.input(*lines), "--json", *flags)
    report = json.loads(result.stdout)
    return result, report, {(row["search"], row["k"]): row for row in report.pop("results")}


def test_each_width_is_measured_against_the_targets_and_the_true_top(shop):
    truths = [items_of(shop.ranking(prompt)) for prompt in PROMPTS]
    lines = [{"prompt": p, "target": truth[1]} for p, truth in zip(PROMPTS, truths, strict=True)]
    flags = "-k 3 -k 1 -n 3 -n 80 --beam-widths 1,2 --exact".split()
    result, _, rows = evaluated(shop, lines, *flags)
    assert (result.exception, result.stderr, len(rows)) == (None, "", 8)
    for name in "exact", "-n 80":
        figures = [rows[name, 3][key] for key in ("recall", "ndcg", "mrr", "exact_found", "proven")]
        assert figures == pytest.approx([1, 1 / math.log2(3), 1 / 2, 1, 1])
        assert rows[name, 1]["recall"] == 0 < rows[name, 1]["seconds_per_case"]
    for name, widths in ("-n 3", None), ("--beam-widths 1,2", [1, 2]):
        found = [shop.hits(prompt, num_beams=3, beam_widths=widths) for prompt in PROMPTS]
        pairs = [(items_of(hits)[:3], truth) for hits, truth in zip(found, truths, strict=True)]
        row = rows[name, 3]
        assert row["recall"] == sum(truth[1] in top for top, truth in pairs) / 6
        assert row["exact_found"] == sum(len({*top} & {*truth[:3]}) for top, truth in pairs) / 18
        assert row["proven"] == sum(hit.proven for hits in found for hit in hits) / 18
        assert row["exact_found"] < 1


def test_a_bad_line_is_named_and_a_target_outside_the_catalog_is_a_miss(shop):
    one = {"prompt": PROMPTS[0], "include": [4]}
    lines = [
        one | {"target": "4"},
        one | {"target": [4, "4", "gone"]},
        one | {"target": 5},
        "",
        "{",
        one,
        one | {"target": []},
        one | {"target": 4.5},
        {"prompt": [10**9], "target": 4},
        {"target": 4},
    ]
    result, counts, rows = evaluated(shop, lines)
    assert counts == {
        "cases": 3,
        "failed_lines": 6,
        "targets": 4,
        "targets_not_in_catalog": 1,
        "targets_filtered_out": 1,
    }
    assert [(key, row["recall"]) for key, row in rows.items()] == [
        (("-n 10", 10), 0.5),
        (("exact", 10), 0.5),
    ]
    causes = ["5: it is not valid JSON", "6: give target", "7: give target", "8: target", "9: "]
    assert all(f"line {cause}" in result.stderr for cause in [*causes, "10: give either prompt"])
    assert "6 of the lines failed" in str(result.exception)


def test_items_that_share_a_sequence_are_ranked_in_catalog_order(shop):
    line = {"prompt": PROMPTS[0], "boost": {"0": 99}, "target": "twin"}
    _, _, rows = evaluated(shop, [line], "-k", 1, "-k", 2, "--no-exact")
    assert [(row["mrr"], row["exact_found"]) for row in rows.values()] == [(0, None), (0.5, None)]


def test_the_table_warns_of_an_exact_search_that_was_cut_short(shop):
    flags = shop.input(*({"prompt": prompt, "target": 2} for prompt in PROMPTS))
    result = shop.run("eval", *flags, "-k", 2, "--max-nodes", 1)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[0] == ["cases", "6"] and rows[-1][:2] == ["2", "exact"]
    assert result.stderr.count("warning") == 1 and "are not proven" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-k 0", "-k must be"),
        ("-n 0", "num_beams must be"),
        ("--no-exact --max-nodes 9", "--no-exact"),
        ("", "no line that could be evaluated"),
    ],
)
def test_bad_input_is_named(shop, flags, cause):
    assert cause in str(shop.run("eval", *shop.input(), *flags.split()).exception)


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "a.jsonl.xz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_cases_come_in_any_format_of_a_catalog(shop, tmp_path, name):
    prompts = ["a, b: ", 'say "c"\n']
    lines = [{"prompt": prompt, "exclude": [0, 2]} for prompt in prompts]
    expected = [
        json.loads(own) for own in shop.run("search", *shop.input(*lines)).stdout.splitlines()
    ]
    targets = [line["hits"][n]["items"][0] for n, line in enumerate(expected)]
    frame = pd.DataFrame({"Input": prompts, "output": targets, "exclude": [[0, 2]] * 2})
    WRITERS[name](frame, tmp_path / name)
    flags = "--input", tmp_path / name, "--prompt-column", "input"
    found = [json.loads(own) for own in shop.run("search", *flags).stdout.splitlines()]
    assert [line["hits"] for line in found] == [line["hits"] for line in expected]
    assert [int(line["output"]) for line in found] == targets
    report = json.loads(
        shop.run("eval", *flags, "--target-column", "output", "--json", "--no-exact").stdout
    )
    assert (report["cases"], report["results"][0]["mrr"]) == (2, 0.75)
    assert "--target-column: " in str(shop.run("eval", *flags).exception)
    assert "--prompt-column: " in str(shop.run("search", *flags[:2]).exception)


@pytest.mark.parametrize(
    ("catalog", "options", "targets"),
    [
        ("nail\nvise", {"prefix": " ", "suffix": "\n"}, ["nail", " nail\n", ["nail"], "['nail']"]),
        (
            "1 2\n3 4",
            {"template": "<s_{level}_{code}>"},
            ["<s_0_1><s_1_2>\n", ["<s_0_1>", "<s_1_2>"], [1, 2], "1 2"],
        ),
        ("1 2\n3 4", {"offsets": [10, 20]}, [[11, 22], [1, 2], "[11, 22]", [[11, 22]]]),
    ],
)
def test_a_target_may_be_an_item_s_text_or_tokens(shop, tmp_path, catalog, options, targets):
    rows = (f"{n},{item}" for n, item in enumerate(catalog.split("\n"), 1))
    (tmp_path / "a.csv").write_text("\n".join(rows))
    (own := copy(shop)).path = tmp_path / "a.trie"
    Trie.from_catalog(tmp_path / "a.csv", id_column=1, tokenizer=shop.tokenizer, **options).save(
        own.path
    )
    lines = [{"prompt": PROMPTS[0], "boost": {"1": 999}, "target": each} for each in targets]
    _, counts, rows = evaluated(own, lines, "-k", 1, "--no-exact")
    assert (counts["targets"], rows["-n 1", 1]["recall"]) == (4, 1)
    result = own.run("eval", *own.input({"prompt": PROMPTS[0], "target": "<s_0_9>"}))
    assert "no target of" in str(result.exception) and not result.stdout


def test_a_chat_s_last_answer_is_its_target_and_no_part_of_its_prompt(shop, tmp_path):
    (own := copy(shop)).model = shutil.copytree(shop.model, tmp_path / "model")
    (own.model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    best = shop.hits(shop.tokenizer("ab").input_ids, num_beams=10)[0]
    chat = [{"role": "user", "content": [{"type": "text", "text": "ab"}]}]
    answer = [{"role": "assistant", "content": str(best.items[0])}]
    lines = [{"messages": chat + answer}, {"prompt": chat, "target": answer}]
    for line in own.run("search", *own.input(*lines)).stdout.splitlines():
        assert json.loads(line)["hits"][0]["score"] == pytest.approx(best.score, abs=1e-4)
    assert evaluated(own, lines, "--no-exact")[2]["-n 10", 10]["mrr"] == 1


def test_token_ids_need_no_tokenizer_and_one_answer_for_all_shows(shop, tmp_path):
    ignored = shutil.ignore_patterns("*token*", "chat_template*")
    (own := copy(shop)).model = shutil.copytree(shop.model, tmp_path / "model", ignore=ignored)
    lines = [
        {"prompt": p, "boost": {str(max(n, 5)): 99}, "target": 5}
        for n, p in enumerate(PROMPTS[:4], 3)
    ]
    result, _, rows = evaluated(own, [*lines, {"prompt": "a", "target": 5}], "-k", 1)
    figures = [rows["exact", 1][key] for key in ("recall", "commonest_top", "commonest_top_share")]
    assert figures == [0.75, "5", 0.75] and "has no tokenizer" in result.stderr
