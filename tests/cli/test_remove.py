import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gen_plugins.entrypoints.cli import app
from gen_plugins.entrypoints.cli.writing import changing
from typer.testing import CliRunner

from gen_plugins import Trie
from tests.cli.test_build import MAIN
from tests.oracles import refused

NAMES = ["saw", "café noir", "007", "7", "1.0", "1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trie.from_sequences([[n, 9] for n in range(6)], item_ids=NAMES).save("text.trie")
    Trie.from_sequences([[n] for n in range(6)], attributes={"n": range(6)}).save("a.trie")


def remove(arguments, content):
    Path("ids.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    result = CliRunner().invoke(app, f"remove {arguments}", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def ids_in(path):
    return [name for name, _ in Trie.load(path).items()]


def test_removes_every_sequence_of_an_id_and_names_the_ids_that_are_not_there():
    Trie.from_sequences([[1], [2], [3]], item_ids=[5, 6, 5]).save("b.trie")
    result = remove("b.trie ids.txt", "id\n5\n8\n5\n8\n\x1b[2J\n")
    assert list(Trie.load("b.trie").items()) == [(6, [2])]
    assert result.stderr == "warning: ids.txt: the trie has no item 'id', '8', '\\x1b[2J'\n"
    assert result.stdout.splitlines()[:4] == [
        "Wrote b.trie",
        "  removed       2",
        "  unknown ids   3",
        "  items         1",
    ]


def test_the_other_items_keep_their_ids_and_attributes_in_another_file():
    remove("a.trie ids.txt -o b.trie", "0\n3.0")
    assert (ids_in("a.trie"), ids_in("b.trie")) == ([0, 1, 2, 3, 4, 5], [1, 2, 4, 5])
    assert list(Trie.load("b.trie").filter(where={"n": 4}).items()) == [(4, [4])]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("\ufeff café noir \r\n\r\n007\r\n1.0".encode(), ""),
        ("café noir\r007\r1.0\r".encode("utf-16"), ""),
        ("café noir\n007\n1.0\n".encode("cp1252"), "--encoding cp1252"),
        (gzip.compress("café noir\n007\n1.0\n".encode(), mtime=0), ""),
    ],
    ids=["windows", "utf-16", "cp1252", "gzip"],
)
def test_text_ids_are_read_as_written_however_the_file_was_saved(content, flags):
    assert not remove(f"text.trie ids.txt {flags}", content).stderr
    assert ids_in("text.trie") == ["saw", "7", "1"]


@pytest.mark.parametrize("content", ["", "\n".join(map(str, range(10, 160)))], ids=["none", "150"])
def test_a_file_that_loses_nothing_is_not_written(content):
    before, result = os.stat("a.trie").st_ino, remove("a.trie ids.txt", content)
    assert result.stdout.startswith("Left a.trie as it was\n")
    assert result.stderr.endswith("'109' and 50 more\n") if content else not result.stderr
    assert os.stat("a.trie").st_ino == before


@pytest.mark.parametrize(
    ("arguments", "content", "message", "kind"),
    [
        ("a.trie ids.txt", "0\n1\n2\n3\n4\n5\n6", "names every item of a.trie", ValueError),
        ("a.trie ids.txt", b"1\n\xe9\n", "line 2.*--encoding", ValueError),
        ("a.trie ids.txt --encoding x", "1", "not a text encoding", ValueError),
        ("a.trie ids.txt -o ids.txt", "1", "would overwrite the list of ids", ValueError),
        ("a.trie absent.txt", "1", "cannot read absent.txt", FileNotFoundError),
        ("absent.trie ids.txt", "1", "cannot read absent.trie", FileNotFoundError),
    ],
)
def test_a_refusal_leaves_the_trie_whole(arguments, content, message, kind):
    with refused(message, kind):
        remove(arguments, content)
    assert len(ids_in("a.trie")) == 6


def start(arguments):
    """Starts a command, and returns once it says that it is waiting for its turn."""
    command = [sys.executable, "-c", MAIN, *arguments.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert process.stderr.readline().startswith(b"Waiting for another command")
    return process


def test_commands_that_change_one_file_at_once_all_take_effect():
    Path("ids.txt").write_text("1\n")
    Path("new.csv").write_text("id,code\n77,8 8\n")
    Path("link.trie").symlink_to("a.trie")
    with changing(Path("a.trie")):
        commands = "remove link.trie ids.txt", "build new.csv --onto a.trie --id-column id"
        waiting = list(map(start, commands))
        Trie.load("a.trie").filter(exclude=[4]).save("a.trie")
    assert [(each.communicate()[1], each.returncode) for each in waiting] == [(b"", 0)] * 2
    assert ids_in("a.trie") == [0, 2, 3, 5, 77]


def test_a_whole_build_is_not_undone_by_an_update_that_began_before_it():
    Path("new.txt").write_text("8 8\n")
    with changing(Path("a.trie")):
        waiting = start("build new.txt -o a.trie")
        Trie.load("a.trie").filter(exclude=[4]).save("a.trie")
    waiting.communicate()
    assert list(Trie.load("a.trie").items()) == [(0, [8, 8])]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("gone.csv", '"1"\n"3"\n', ""),
        ("gone.txt", '"1"\n"3"\n', ""),
        ("gone.dat", "1\n3\n", ""),
        ("gone.csv", "Nummer\n1\n3.0\n", ""),
        ("gone.csv", "title;SKU\nnail;1\n;\nvise;3\nsaw;\n", "--id-column sku"),
        ("gone.tsv", "nail\t1\nvise\t3\n", "--id-column 2"),
        ("gone.json", "[1, 3.0, null]", ""),
        ("gone.jsonl", '{"id": "1", "a": 2}\n{"id": 3}', "--id-column id"),
    ],
)
def test_ids_are_read_from_any_catalog_file(name, content, flags):
    Path(name).write_text(content)
    remove(f"a.trie {name} {flags}", "")
    assert ids_in("a.trie") == [0, 2, 4, 5]


def test_the_column_of_ids_is_the_build_s_or_is_asked_for():
    Path("shop.csv").write_text("code,sku\n1 2,a\n3 4,b\n")
    Trie.from_catalog("shop.csv", id_column="sku").save("b.trie")
    Path("gone.csv").write_text("title,sku\nnail,a\n")
    remove("b.trie gone.csv", "")
    assert ids_in("b.trie") == ["b"]
    with refused("which column holds the ids with --id-column. Its columns are: 1 'title'"):
        remove("a.trie gone.csv", "")
    with refused("ids.txt does not list ids.*--id-column"):
        remove("a.trie ids.txt", "1,nail\n2,vise\n")
    with refused("ids.txt does not list ids"):
        remove("text.trie ids.txt", "saw\tx\n007\ty\n")
