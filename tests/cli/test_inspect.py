"""`gen-plugins info`, `search` and `doctor`, run as commands."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from gen_plugins import Trie

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(*arguments):
    program = Path(sys.executable).with_name("gen-plugins")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def cities(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "cities.trie"
    Trie.from_strings(["Paris", "[red]Rome\x1b[2J", "New York"], SMOL).save(path)
    return path


def test_info_gives_size_and_shape(tmp_path):
    Trie.from_sequences([[1, 2], [1, 3], [1, 3], [4]]).save(path := tmp_path / "a.trie")
    facts = json.loads(command("info", path, "--json").stdout)
    assert [facts[key] for key in ("items", "sequences", "collisions", "depth")] == [4, 3, 1, 2]
    assert facts["file_bytes"] == path.stat().st_size
    assert [tuple(level.values()) for level in facts["levels"]] == [(1, 2, 2), (2, 1, 2)]
    assert ["collisions", "1"] in [
        line.split() for line in command("info", path).stdout.splitlines()
    ]


def test_a_bad_file_gives_one_line(tmp_path):
    result = command("info", tmp_path / "gone.trie")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("error: cannot read")


@pytest.mark.engine
def test_search_prints_a_table_or_json(cities):
    question = "What is the capital of France? Reply with the name alone."
    hits = json.loads(
        command("search", SMOL, cities, question, "--chat", "--json", "-n", "2").stdout
    )
    assert (len(hits), hits[0]["items"], hits[0]["text"]) == (2, ["Paris"], "Paris")
    assert r"[red]Rome\x1b[2J" in command("search", SMOL, cities, "City:").stdout


def test_search_names_a_missing_folder(cities):
    assert "no such folder" in command("search", "./nowhere", cities, "City:").stderr


def test_the_version_is_the_package_s():
    assert command("--version").stdout == f"gen-plugins {version('gen-plugins')}\n"


@pytest.mark.engine
def test_search_refuses_a_trie_for_another_tokenizer(cities):
    result = command("search", GPT2, cities, "City:")
    assert (result.returncode, "built for another tokenizer" in result.stderr) == (1, True)


@pytest.mark.engine
def test_doctor_reports_hooks_kernels_entries_and_files(cities, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "token_text")
    result = command("doctor", "--tokenizer", SMOL, "--trie", cities)
    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert result.returncode == 0
    assert lines >= {
        "gen_plugins_trie all hooks fit",
        "gen_plugins_token_text off, by GEN_PLUGINS_DISABLE",
        "kernels on cpu the cpu backend",
        "gen_plugins.tries none",
        "detokenizer fast path",
        "trie matches the tokenizer",
    }
    monkeypatch.setenv("VLLM_PLUGINS", "")
    result = command("doctor", "--tokenizer", GPT2, "--trie", cities)
    assert (result.returncode, "PROBLEM: the trie was built for another" in result.stdout) == (
        1,
        True,
    )


@pytest.mark.engine
def test_a_batch_keeps_its_good_lines_and_names_the_bad(tmp_path):
    names, path = ["Paris", "Rome", "Oslo"], tmp_path / "a.trie"
    Trie.from_strings(names, SMOL, attributes={"north": [False, False, True]}).save(path)
    assert "north (boolean)" in command("info", path).stdout
    lines = [
        {"user": 1, "messages": [{"role": "user", "content": "Name the capital of France."}]},
        {"user": 2, "prompt": "City:", "where": {"north": True}},
        {"user": 3, "prompt": "City:", "boost": {"Rome": "high"}},
        {"user": 4, "prompt": [10**9]},
        {"user": 5, "prompt": "City:", "exclude": ["Paris"], "boost": {"Oslo": 99}},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, lines), "", "{"]))
    flags = "--input", source, "--output", tmp_path / "out.jsonl", "--device", "cpu"
    result = command(
        "search", SMOL, path, *flags, "--dtype", "float32", "--max-per-prefix", "1", "1"
    )
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [line.get("user") for line in written] == [1, 2, 3, 4, 5, None]
    found = [[hit["text"] for hit in line.get("hits", [])] for line in written]
    assert (sorted(found[0]), *found[1:]) == (sorted(names), ["Oslo"], [], [], ["Oslo", "Rome"], [])
    assert result.returncode == 1
    for cause in "line 3: boost", "line 4: ", "line 7: it is not valid JSON", "3 of the lines":
        assert cause in result.stderr
    assert (
        "overwrite the input"
        in command("search", SMOL, path, "--input", source, "-o", source).stderr
    )
