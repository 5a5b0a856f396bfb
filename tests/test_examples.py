"""Every example, and every code block of the README, runs as written."""

import ast
import json
import re
import subprocess

import numpy as np
import pytest

from tests.examples import ROOT, blocks, promised, run_commands, run_example
from tests.rig import llm_options, serve
from tests.rig.settings import environment

pytestmark = pytest.mark.engine


def test_the_demo_keeps_every_beam_valid():
    output = run_example("demo.py")
    free, guided = map(int, re.findall(r"(\d+) of 12 valid", output))
    assert free < guided == 12
    assert all(f"'{country}'" in output for country in ("Peru", "Chile", "Uruguay"))
    countries = (ROOT / "examples/countries.txt").read_text().splitlines()
    answer = json.loads(output.partition("As JSON: ")[2])
    assert len(set(answer["countries"]) & set(countries)) == 2


def test_the_recommender_learns_a_made_up_shop(tmp_path):
    rng = np.random.default_rng(0)
    codes = np.unique(rng.integers(0, [6, 6, 3, 256], (60, 4)), axis=0).tolist()
    starts = rng.integers(0, len(codes), 300)  # Each item is followed by the seventh after it.
    users = [
        ((start + 7 * np.arange(rng.integers(5, 8))) % len(codes)).tolist() for start in starts
    ]
    for name, rows in ("inter", users), ("index_rqvae", codes):
        (tmp_path / f"{name}.json").write_text(json.dumps(dict(enumerate(rows))))
    output = run_example("recommender.py", tmp_path, "--epochs", "20", "--users", "40")
    recall = dict(re.findall(r"^(unconstrained|\d+ beams|exact) +(\S+)", output, re.MULTILINE))
    assert len(recall) == 4 and min(float(recall[name]) for name in ("10 beams", "exact")) > 0.9


def test_calibrated_labels_are_right_on_plain_messages(tmp_path):
    rows = [
        "text,category",
        "My card has still not arrived,card_arrival",
        '"Hello, what is your exchange rate for euros?",exchange_rate',
        "I forgot my passcode,passcode_forgotten",
    ]
    for name in "train.csv", "test.csv":
        (tmp_path / name).write_text("\n".join(rows))
    output = run_example("classify.py", tmp_path)
    assert "Calibrated: 100.0% of 3 right" in output and "same label for 3 of 3" in output


def test_a_model_of_one_s_own_learns_and_its_cache_changes_nothing():
    plain, cached = map(float, re.findall(r"recall@5 is (\S+)", run_example("own_model.py")))
    assert plain == cached > 0.9


def test_grpo_samples_items_agrees_with_its_sampler_and_learns():
    output = run_example("grpo.py")
    items, rollouts = map(int, re.search(r"(\d+) of (\d+) rollouts are items", output).groups())
    assert items == rollouts > 1000
    allowed, whole, _ = map(float, re.findall(r"from the sampler's by up to (\S+)", output))
    assert allowed < 1e-4 and whole > 1
    before, after = map(float, re.search(r"Reward: (\S+) at first, (\S+) at", output).groups())
    assert before < 0.2 and after > 0.7


def test_grpo_s_rollouts_from_vllm_follow_the_trainer_s_weights():
    options = json.dumps(llm_options(max_model_len=32, max_num_seqs=128))
    output = run_example("grpo.py", "--steps", "3", "--vllm", options, env=environment())
    assert "384 of 384 rollouts are items" in output
    assert float(re.search(r"ratio of probabilities is within (\S+) of 1", output)[1]) < 1e-4
    allowed, _, stale = map(float, re.findall(r"from the sampler's by up to (\S+)", output))
    assert allowed < 1e-4 and stale > 1e-2


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tries.md",
        "docs/rules.md",
        "docs/patterns.md",
        "docs/transformers.md",
        "docs/scores.md",
        "docs/exact.md",
        "docs/pytorch.md",
        "docs/thinking.md",
        "docs/detokenizer.md",
    ],
)
def test_python_blocks_run_and_print_what_their_comments_say(page, capsys):
    text = (ROOT / page).read_text()
    for block in blocks(text, "python"):
        exec(block, {})
    printed = capsys.readouterr().out.splitlines()
    assert blocks(text, "python") and set(promised(text)) <= set(printed)


def test_the_readme_s_commands_build_and_serve_a_catalog(tmp_path):
    _install, commands, make = blocks((ROOT / "README.md").read_text(), "sh")
    for line in make.splitlines():  # This run is `make test`, and the demo has its test above.
        subprocess.run(["make", "-n", line.split()[1]], cwd=ROOT, check=True, capture_output=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    model, *flags, file = run_commands(commands, tmp_path)
    with serve(model, *flags, tmp_path / file) as server:
        lines = run_example("query_server.py", server.url).splitlines()
    one, best, others, choice, _ = (ast.literal_eval(line.partition(": ")[2]) for line in lines)
    countries = set((ROOT / "examples/countries.txt").read_text().splitlines())
    assert {*one, *best, *others, *choice} <= countries
    assert len({*best, *others}) == 8
