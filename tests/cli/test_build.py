import inspect
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest
from gen_plugins.entrypoints.cli import app
from gen_plugins.entrypoints.cli.build import build as command
from typer.testing import CliRunner

from fuzz.catalog_files import tokenizer_json
from gen_plugins import Trie
from gen_plugins.catalog.options import Options
from tests.catalog.support import ENCODER, items_of
from tests.oracles import refused

MAIN = "from gen_plugins.entrypoints.cli import main; main()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tokenizer_json())
    (tmp_path / "a.txt").write_text("1 2\n3 4\n")
    return tmp_path


def build(arguments):
    result = CliRunner().invoke(app, f"build {arguments}", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run(code=MAIN, **streams):
    arguments = [sys.executable, "-c", code, "build", "a.txt", "-o", "a.trie"]
    return subprocess.run(arguments, text=True, **streams)


def test_the_summary_counts_every_row(folder):
    (folder / "a.csv").write_text("Catalog\nid,title\n1,[/b] nail\n\n2,vise\n2,vise\n3,vise\n4,\n")
    flags = r"--tokenizer tokenizer.json --id-column id --skip-empty --prefix ' ' --suffix '\n'"
    assert build(f"a.csv -o [red].trie {flags}").splitlines() == [
        "Wrote [red].trie",
        "  first item    '[/b] nail' with id 1",
        "  header        'id', 'title'",
        "  rows read     7",
        "  items         3",
        "  duplicates    1",
        "  collisions    1",
        "  skipped rows  3",
        f"  size          {os.path.getsize('[red].trie') / 1000:.1f} kB",
        "  left out      1 of the rows, above the header: 'Catalog'",
    ]
    titles, around = ["[/b] nail", "vise", "vise"], {"prefix": " ", "suffix": "\n"}
    expected = Trie.from_strings(titles, ENCODER, item_ids=[1, 2, 3], **around)
    assert items_of(Trie.load("[red].trie")) == items_of(expected)


def test_the_summary_shows_rows_that_stray_quotes_have_joined(folder):
    (folder / "a.csv").write_text('id,title\n1,nail\n2,"nail\n3,vise\n4,vise"\n')
    summary = build("a.csv -o a.trie --tokenizer tokenizer.json --column title")
    assert "line breaks   in 1 of the items" in summary


def test_codes_from_an_array():
    np.save("a.npy", np.array([[1, 2, 3], [4, 5, 6]]))
    build("a.npy -o a.trie --transpose --offsets 10,20 --prefix-ids 7,8 --suffix-ids 9")
    assert list(items_of(Trie.load("a.trie"))) == [(7, 8, 10 + n, 23 + n, 9) for n in (1, 2, 3)]


def test_the_command_and_the_method_take_the_same_options():
    shared = {field.name for field in fields(Options)} | {"tokenizer"}
    assert set(inspect.signature(command).parameters) == shared | {"catalog", "output", "onto"}
    assert set(inspect.signature(Trie.from_catalog).parameters) == shared | {"path", "progress"}


@pytest.mark.parametrize(
    ("arguments", "message", "kind"),
    [
        ("a.txt -o ./a.txt", "would overwrite the catalog", ValueError),
        ("a.txt -o link", "would overwrite the catalog", ValueError),
        ("unread.txt -o absent/a.trie", "cannot write absent/a.trie", FileNotFoundError),
        ("unread.txt -o .", "cannot write .: it is not a regular file", OSError),
        ("a.txt -o a.trie --offsets 1,x", "--offsets takes integers", ValueError),
    ],
)
def test_bad_arguments_fail_before_the_catalog_is_read(folder, arguments, message, kind):
    (folder / "link").symlink_to("a.txt")
    with refused(message, kind):
        build(arguments)
    assert (folder / "a.txt").read_text() == "1 2\n3 4\n"


def test_a_failed_or_killed_build_leaves_the_old_file_whole(folder):
    Trie.from_sequences([[9]]).save("a.trie")
    killed = run(f"import os; os.fsync = lambda _: os.kill(os.getpid(), 9); {MAIN}")
    assert killed.returncode == -signal.SIGKILL
    (folder / "a.txt").write_text("1 2\n3 4\n[/b]\n")
    failed = run(f"import sys; sys.argv += ['--kind', 'ids']; {MAIN}", capture_output=True)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("error: a.txt, line 3: '[/b]' is not a list")
    assert items_of(Trie.load("a.trie")) == {(9,): [0]}


def test_progress_goes_to_a_terminal_s_standard_error():
    screen, terminal = pty.openpty()
    done = run(stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        while part := file.read(4096):
            shown += part
    assert b"Writing" in shown
    assert done.stdout.startswith("Wrote a.trie\n")


def test_onto_updates_a_trie_as_it_was_built(folder):
    (folder / "old.csv").write_text("id,code,size,stock\n1,1 2,XL,true\n2,3 4,42,true\n")
    (folder / "new.csv").write_text("id,code,size,stock\n2,5 6,44,false\n3,7 8,46,true\n")
    assert "size (string), stock (boolean)" in build(
        "old.csv -o a.trie --id-column id --attribute size --attribute stock"
    )
    assert "2 items in, 1 out" in build("new.csv --onto a.trie --id-column id")
    trie = Trie.load("a.trie")
    assert list(trie.items()) == [(1, [1, 2]), (2, [5, 6]), (3, [7, 8])]
    assert list(trie.filter(where={"size": "44", "stock": False}).items()) == [(2, [5, 6])]
    (folder / "new.csv").write_text("id,code,size,stock\nNEW-1,9 9,1,true\n")
    with refused("line 2: the ids are integers"):
        build("new.csv --onto a.trie --id-column id")
    (folder / "new.txt").write_text("9 9\n")
    with refused("has no ids"):
        build("new.txt --onto a.trie")
    assert len(Trie.load("a.trie")) == 3


@pytest.mark.parametrize(
    ("name", "content", "flags", "absent"),
    [
        ("new.csv", "id,title,stock\n2,saw,false\n", "--id-column id", "size"),
        ("new.csv", "Shop\n\nid,title\n2,saw\n", "--id-column id", "size, stock"),
        ("new.csv", "2,saw\n", "--id-column 1", "size, stock"),
        ("new.jsonl", '{"id": 2, "title": "saw", "stock": false}', "--id-column id", "size"),
        ("new.json", '{"2": "saw"}', "", "size, stock"),
        ("new.json", '{"id": [2], "title": ["saw"]}', "--id-column id", "size, stock"),
        ("new.txt", "2 saw", "--format id-text", "size, stock"),
    ],
)
def test_onto_keeps_an_attribute_that_the_file_lacks(folder, name, content, flags, absent):
    attributes = {"size": ["XL", "S"], "stock": [True, True]}
    Trie.from_strings(["nail", "vise"], ENCODER, item_ids=[1, 2], attributes=attributes).save("a")
    (folder / name).write_text(content)
    command = f"{name} --onto a --tokenizer tokenizer.json {flags}"
    with refused("for --attribute"):
        build(f"{command} --attribute size")
    assert f"not in file   {absent} (" in build(command)
    trie, saw = Trie.load("a"), ENCODER.encode(["saw"]).tolist()[0]
    where = {"size": "S", "stock": "stock" in absent}
    assert list(trie.filter(where=where).items()) == [(2, saw)]
    assert [name for name, _ in trie.filter(where={"size": "XL"}).items()] == [1]


@pytest.mark.parametrize(("name", "content"), [("b.txt", "a, b\nc"), ("b.json", '["a, b", "c"]')])
def test_onto_takes_a_file_with_no_columns(folder, name, content):
    Trie.from_strings(["nail"], ENCODER, attributes={"size": [1]}).save("a")
    (folder / name).write_text(content)
    build(f"{name} --onto a --tokenizer tokenizer.json")
    assert [id for id, _ in Trie.load("a").filter(where={"size": None}).items()] == ["a, b", "c"]


def test_a_doubt_is_one_line_on_standard_error(folder):
    (folder / "a.txt").write_text("Smith,John\nDoe,Jane\n")
    result = CliRunner().invoke(app, "build a.txt -o a.trie --tokenizer tokenizer.json")
    assert result.stderr.splitlines() == [
        "warning: a.txt: each line is read as one item, but the file looks like a table; "
        "pass --column to read it so, or --format text to keep the lines"
    ]
