"""`--engine vllm` gives what transformers does, on a real engine."""

import json
import subprocess
import sys

import pytest

from tests.rig.settings import environment, llm_options

pytestmark = pytest.mark.engine

# Both commands share a process, since importing vLLM takes longer than starting it.
BOTH = """
import gc, sys
from gen_plugins.entrypoints.cli import main
flags = sys.argv[1:]
for own in ["search"], ["eval", "--json", "-k", "3"]:
    sys.argv[1:] = own + flags
    try:
        main()
    except SystemExit as end:
        print(end, file=sys.stderr)
    gc.collect()  # An engine that is freed later would shut down the next one's process groups.
"""
RULES = [
    {},
    {"exclude": []},
    {"exclude": list(range(30)), "boost": {"40": 3}},
    {"include": [2, 4, 6, "twin"], "strict": True},
    {"where": {"cheap": {"$ne": None}}},  # It narrows --where, and does not replace it.
    {"where": {"cheap": False}},
    {"prompt": [10**9]},
    {"boost": {"2": "high"}},
    {"prompt": "Some text"},
]


def test_search_and_eval_give_the_results_of_transformers(shop):
    lines = [{"prompt": [40 + n, 50], "target": 4} | own for n, own in enumerate(RULES)]
    flags = [*shop.input(*lines), "-n", "3", "--where", '{"cheap": true}']
    *expected, figures = (
        json.loads(line)
        for command in (["search"], ["eval", "--json", "-k", 3])
        for line in shop.run(*command, *flags).stdout.splitlines()
    )
    shop.input(*lines, {"prompt": [40] * 600, "target": 4})
    flags += "--engine", "vllm", "--engine-args", json.dumps(llm_options())
    result = subprocess.run(
        [sys.executable, "-c", BOTH, shop.model, shop.path, *flags],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert result.stderr.count("4 of the lines failed") == 2, result.stderr[-4000:]
    *found, too_long, report = map(json.loads, result.stdout.splitlines())
    assert "512" in too_long["error"]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for hit, twin in zip(ours.get("hits", []), theirs.get("hits", []), strict=True):
            assert (hit["items"], hit["text"]) == (twin["items"], twin["text"])
            assert hit["score"] == pytest.approx(twin["score"], abs=1e-3)
    for row in report["results"] + figures["results"]:
        del row["seconds_per_case"]
    assert report == figures | {"failed_lines": 4}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--engine-args {}", "is for --engine vllm"),
        ("--engine vllm --engine-args [1]", "must be a JSON object"),
        ("--engine vllm --device cpu", "CUDA_VISIBLE_DEVICES"),
        ("--engine vllm -n 60000", "the beam width must be"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused_before_it_starts(shop, flags, cause):
    assert cause in str(shop.run("search", "Next:", *flags.split()).exception)
