"""Every example, and every code block of the README, runs as written."""

import ast
import json
import re
import subprocess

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


def test_the_recommender_recommends_only_real_products():
    rows = re.findall(
        r"(\d+) +with(out)? trie +(\d+)% +(\d+)%", run_example("recommender.py", "150")
    )
    valid = {(int(width), not out): int(share) for width, out, share, _ in rows}
    assert [valid[width, True] for width in (8, 32, 128)] == [100] * 3
    assert valid[128, False] < 100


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
        "docs/thinking.md",
    ],
)
def test_python_blocks_run_and_print_what_their_comments_say(page, capsys):
    text = (ROOT / page).read_text()
    for block in blocks(text, "python"):
        exec(block, {})
    printed = capsys.readouterr().out.splitlines()
    assert blocks(text, "python") and set(promised(text)) <= set(printed)


def test_the_readme_s_commands_build_and_serve_a_catalog(tmp_path):
    make, commands = blocks((ROOT / "README.md").read_text(), "sh")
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
