"""`gen-plugins search`, on a tiny model."""

import json

import pytest

pytestmark = pytest.mark.engine

PROMPTS = [[40 + n, 50, 60 + n] for n in range(6)]


def found(shop, *flags):
    result = shop.run("search", *shop.input(*({"prompt": each} for each in PROMPTS)), *flags)
    return [json.loads(line)["hits"] for line in result.stdout.splitlines()]


def column(rows, name):
    return [[hit[name] for hit in hits] for hits in rows]


def test_exact_gives_the_true_ranking_where_the_beams_miss_it(shop):
    truth = [[hit.items for hit in shop.ranking(prompt)[:2]] for prompt in PROMPTS]
    exact = found(shop, "-n", 2, "--exact")
    assert column(exact, "items") == truth != column(found(shop, "-n", 2), "items")
    assert column(exact, "proven") == [[True, True]] * len(PROMPTS)


def test_max_nodes_ends_an_exact_search_with_a_warning(shop):
    with pytest.warns(UserWarning, match="max_nodes ended"):
        rows = found(shop, "-n", 2, "--exact", "--max-nodes", 1)
    assert not all(map(all, column(rows, "proven")))


def test_beam_widths_set_the_width_apart_from_the_hits(shop):
    expected = [shop.hits(prompt, num_beams=5, beam_widths=[1, 2]) for prompt in PROMPTS]
    rows = found(shop, "-n", 5, "--beam-widths", "1,2")
    assert column(rows, "items") == [[hit.items for hit in hits] for hits in expected]
    assert all(len({tokens[0] for tokens in own}) == 1 for own in column(rows, "token_ids"))


def test_the_table_says_which_hits_are_proven(shop):
    table = shop.run("search", "1 2", "-n", 1, "--exact").stdout
    assert [line.split()[-1] for line in table.splitlines()] == ["proven", "yes"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--beam-widths 1,x", "--beam-widths takes integers"),
        ("--beam-widths ,", "length of beam_widths"),
        ("--max-nodes 5", "needs exact"),
        ("--exact --sample", "cannot be combined"),
    ],
)
def test_a_bad_option_is_named(shop, flags, cause):
    assert cause in str(shop.run("search", "1 2", *flags.split()).exception)


@pytest.mark.parametrize(("command", "stage"), [("search", "Searching"), ("eval", "Evaluating")])
def test_a_terminal_gets_the_bar_and_a_pipe_gets_the_results(shop, command, stage, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich then takes standard error for a terminal.
    result = shop.run(command, *shop.input({"prompt": PROMPTS[0], "target": 3}), "--json")
    assert f"{stage}: 1 lines" in result.stderr
    assert json.loads(result.stdout).keys() & {"hits", "results"}
