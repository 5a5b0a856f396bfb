"""`gen-plugins eval`, on a tiny model."""

import json
import math

import pytest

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
        one | {"target": 4.0},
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


def test_the_exact_top_has_k_items_though_an_id_has_several_sequences(shop):
    line = {"prompt": PROMPTS[0], "include": [1, 2, 3], "boost": {"1": 99, "2": 50}, "target": 2}
    _, _, rows = evaluated(shop, [line], "-k", 2)
    assert (rows["exact", 2]["mrr"], rows["-n 2", 2]["exact_found"]) == (0.5, 0.5)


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
