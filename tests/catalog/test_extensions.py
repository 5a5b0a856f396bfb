import gzip
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gen_plugins import Trie, registry
from gen_plugins.trie.installed import named_trie
from tests.oracles import refused

MODULE = """
import numpy as np
from gen_plugins import Trie

def a_trie(): return Trie.from_sequences([[1, 2]])
def a_path(): return "a.trie"
def nothing(): pass
def raises(*path): raise KeyError("lost")
def exits(): raise SystemExit(3)

def lists(path): yield [list(line) for line in path.read_bytes().split()]
def arrays(path): yield from (np.array([[1, 2]]), np.array([[3]]))
def columns(path): yield {"Id": np.array(["a", "b"]), "codes": (np.array([1, 2]), (3,))}
def rows(path): yield "a row"
def uneven(path): yield {"id": [1], "codes": [[1], [2]]}
"""
ENTRIES = {
    registry.TRIES: ["a_trie", "a_path", "nothing", "raises", "exits", "np", "absent"],
    registry.FORMATS: ["lists", "arrays", "columns", "rows", "uneven", "raises", "absent", "text"],
}


@pytest.fixture
def third_party(tmp_path, monkeypatch):
    info = tmp_path / "site" / "third_party-1.dist-info"
    info.mkdir(parents=True)
    (info.parent / "third_party.py").write_text(MODULE)
    (info / "METADATA").write_text("Name: third-party\nVersion: 1\n")
    with open(info / "entry_points.txt", "w") as file:
        for group, names in ENTRIES.items():
            print(f"[{group}]", *(f"{n} = third_party:{n}" for n in names), sep="\n", file=file)
    monkeypatch.syspath_prepend(info.parent)
    yield
    sys.modules.pop("third_party", None)


def test_listing_entries_and_reading_other_formats_import_none(third_party, read):
    assert set(registry.entries(registry.TRIES)) >= set(ENTRIES[registry.TRIES])
    assert read("a.txt", "[1, 2]") == {(1, 2): [0]}  # Its broken `text` does not replace ours.
    assert "third_party" not in sys.modules


def test_a_named_trie_is_a_trie_or_a_path(third_party):
    assert [1, 2] in named_trie("a_trie")
    assert named_trie("a_path") == Path("a.trie")


@pytest.mark.parametrize(
    ("name", "message", "kind"),
    [
        ("other", "has no entry 'other'. Installed: .*a_trie", ValueError),
        ("absent", "entry 'absent' failed: AttributeError", ValueError),
        ("raises", "entry 'raises' failed: KeyError: 'lost'", ValueError),
        ("exits", "entry 'exits' failed: SystemExit", ValueError),
        ("nothing", "entry 'nothing' returned None", TypeError),
        ("np", "entry 'np' is .* not a function", TypeError),
    ],
)
def test_a_broken_trie_entry_is_named(third_party, name, message, kind):
    with refused(message, kind):
        named_trie(name)


def test_a_reader_yields_lists_arrays_or_columns(third_party, read):
    assert read("a.LISTS.gz", gzip.compress(b"\1\2 \3")) == {(1, 2): [0], (3,): [1]}
    assert read("a.txt", "", format="arrays", offsets=[10]) == {(11, 12): [0], (13,): [1]}
    assert read("a.columns", "", id_column="id") == {(1, 2): ["a"], (3,): ["b"]}


@pytest.mark.parametrize(
    ("name", "message", "kind"),
    [
        ("absent", "entry 'absent' failed: AttributeError", ValueError),
        ("raises", "entry 'raises' failed: KeyError", ValueError),
        ("rows", "reader 'rows' must yield batches", TypeError),
        ("uneven", "reader 'uneven' gave columns of different lengths", ValueError),
    ],
)
def test_a_broken_reader_is_named_when_it_is_needed(third_party, read, name, message, kind):
    with refused(message, kind):
        read(f"a.{name}", "")


@pytest.mark.engine
def test_the_example_package_installs_and_works(tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "examples/extension", tmp_path / "source")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    uv = shutil.which("uv", path=Path(sys.executable).parent)
    command = [uv, *install, "--python", sys.executable] if uv else [sys.executable, "-m", *install]
    subprocess.run(command, check=True)
    with closing(sqlite3.connect(tmp_path / "a.sqlite")) as database, database:
        database.execute("CREATE TABLE items (sku, codes)")
        database.executemany("INSERT INTO items VALUES (?, ?)", [("a", "1 2"), ("b", "3 4")])
    code = """if True:
        from pathlib import Path
        from gen_plugins.entrypoints.cli import main
        from gen_plugins.entrypoints.cli.doctor import _files
        from gen_plugins.trie.installed import named_trie
        named_trie("sentiment").save("sentiment.trie")
        assert next(_files(None, Path("sentiment"), None))[1].startswith("whole")
        main()
    """
    arguments = ["build", "a.sqlite", "-o", "a.trie", "--id-column", "sku"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=tmp_path, env=environment, check=True
    )
    assert Trie.load(tmp_path / "a.trie").lookup([3, 4]) == ["b"]
    assert Trie.load(tmp_path / "sentiment.trie").lookup([3967]) == ["positive"]
