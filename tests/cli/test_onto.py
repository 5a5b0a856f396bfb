"""`build --onto` reads and spells an update as the first build did."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from gen_plugins.entrypoints.cli import app
from typer.testing import CliRunner

from gen_plugins import Trie
from gen_plugins.trie import container
from tests.catalog.support import ENCODER
from tests.catalog.test_attributes import ids
from tests.cli.test_build import MAIN, build, folder, run  # noqa: F401
from tests.oracles import refused
from tests.trie.test_released import FOLDER, GPT2

TEXT = "--tokenizer tokenizer.json"
SHOP = ("sku,title,note\n1,apple,x\n2,pear,y\n", "sku,title,note\n2,plum,z\n")
# The first file, the update, and the flags of the first build.
BUILDS = {
    "around": (*SHOP, rf"{TEXT} --id-column sku --column title --prefix ' ' --suffix '\n'"),
    "spellings": (
        *SHOP,
        f"{TEXT} --id-column 1 --column 2 --prefix '' --prefix ' ' --suffix-ids 7",
    ),
    "aliases": (*SHOP, f"{TEXT} --id-column sku --aliases note"),
    "offsets": ("1,1 2\n2,3 4\n", "2,5 7\n", "--id-column 1 --offsets 100,200"),
    "template": (
        "1;1 2\n2;3 4\n",
        "2;5 7\n",
        f"{TEXT} --id-column 1 --template '<s_{{level}}_{{code}}>'",
    ),
    "digits": ("id,name\n1,a\n2,b\n", "id,name\n2,3 4\n", f"{TEXT} --id-column id"),
    "layout": ("1::a\n2::b\n", "#\n2::c\n", f"{TEXT} --id-column 1 --delimiter :: --comment '#'"),
}


def first_build(name, content, flags):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    build(f"{name} -o a.trie {flags}")


def onto(name, content, flags=""):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    build(f"{name} --onto a.trie {flags}")
    return Trie.load("a.trie")


def forget_the_build():
    arrays, metadata = container.read(path := Path("a.trie"), mapped=False)
    container.write(
        path, arrays, {k: v for k, v in metadata.items() if k not in ("build", "checksum")}
    )


@pytest.mark.parametrize(("old", "new", "flags"), BUILDS.values(), ids=BUILDS)
def test_an_update_needs_no_flag(old, new, flags):
    first_build("old.csv", old, flags)
    kept = [item for item in Trie.load("a.trie").items() if item[0] == 1]
    Path("new.csv").write_text(new)
    build(f"new.csv -o new.trie {flags}" + " --kind text" * ("name" in new))
    for again in "", flags:
        assert list(onto("new.csv", new, again).items()) == kept + list(
            Trie.load("new.trie").items()
        )


@pytest.mark.parametrize(
    ("name", "flags", "was"),
    [
        ("around", "--prefix ''", "--prefix ' '"),
        ("around", "--suffix ''", r"--suffix '\\n'"),
        ("around", "--mid-text", "--no-mid-text"),
        ("around", "--kind tokens", "--kind 'text'"),
        ("spellings", "--prefix ' '", "--prefix '' --prefix ' '"),
        ("offsets", "--offsets 100", "--offsets 100,200"),
        ("template", "--offsets 5", "--template '<s_"),
    ],
)
def test_a_flag_that_would_spell_items_differently_is_refused(name, flags, was):
    old, new, first = BUILDS[name]
    first_build("old.csv", old, first)
    with refused(f"were spelled with {was}"):
        onto("new.csv", new, flags)


def test_an_update_may_come_in_another_form():
    first_build(
        "old.csv",
        "id;title\n1;café\n".encode("cp1252"),
        f"{TEXT} --id-column id --encoding cp1252 --header",
    )
    onto("a.csv", "id,title\n2,thé\n")
    onto("b.csv", "id,title\n3,olé\n".encode("cp1252"))
    trie = onto("c.jsonl", '{"id": 4, "title": "né"}')
    expected = Trie.from_strings(["café", "thé", "olé", "né"], ENCODER, item_ids=[1, 2, 3, 4])
    assert list(trie.items()) == list(expected.items())
    with refused("no column 'id'.*was built with --column 'title' --id-column 'id'"):
        onto("d.csv", "sku,title\n1,a\n")
    with refused("no column 'title'"):
        onto("d.csv", "id,stock\n1,5\n")
    with refused("--id-column"):
        onto("e.txt", "café\n")


def test_attributes_are_read_as_at_first_and_kept_where_an_update_lacks_them():
    old = "id;code;tags;price;added;recalled\n1;1 2;a|b;1.299,50;13/1/2024;true\n"
    old += "2;3 4;b;2;1/1/2024;true\n"
    names = " ".join(f"--attribute {name}" for name in ("tags", "price", "added", "recalled"))
    first_build("old.csv", old, f"--id-column id --list-separator '|' {names}")
    trie = onto("new.csv", "id,code,tags,price,added\n1,5 6,7|8,1.299,3/5/2024\n3,7 8,9,,N/A\n")
    assert ids(trie, {"tags": "8", "price": 1299, "added": "2024-05-03", "recalled": True}) == [1]
    assert ids(trie, {"recalled": {"$ne": True}}) == ids(trie, {"tags": "9", "added": None}) == [3]
    rows = [{"id": 1, "code": [5], "recalled": None}, {"id": 2, "code": [6], "tags": ["c"]}]
    trie = onto("new.json", json.dumps(rows))
    assert (ids(trie, {"recalled": True, "tags": "c"}), ids(trie, {"tags": "7"})) == ([2], [1])
    with refused("'price' holds numbers, and 'about 5' is text"):
        onto("new.csv", "id,code,price\n1,5 6,4\n2,7 8,about 5\n")
    with refused("'added' holds dates, and 'soon' is none"):
        onto("new.csv", "id,code,added\n1,5 6,soon\n")


def test_an_update_without_the_aliases_does_not_drop_them_unasked():
    first_build("old.csv", SHOP[0], BUILDS["aliases"][2])
    with refused("no column 'note' for --aliases.*--aliases ''"):
        onto("new.csv", "sku,title\n2,plum\n")
    assert len(onto("new.csv", "sku,title\n2,plum\n", "--aliases ''").sequences(2)) == 1


def test_a_trie_with_no_record_asks_for_each_flag_once():
    old, new, _ = BUILDS["around"]
    first_build(
        "old.csv",
        old.replace("x", "x|y"),
        f"{BUILDS['around'][2]} --attribute note --list-separator '|'",
    )
    forget_the_build()
    flags = f"{TEXT} --column title"
    for flag in "--id-column sku", "--prefix ' '", r"--suffix '\n'", "--list-separator '|'":
        with refused(flag.split()[0]):
            onto("new.csv", new, flags)
        flags += f" {flag}"
    onto("new.csv", new, flags)
    expected = Trie.from_strings(["fig"], ENCODER, prefix=" ", suffix="\n").sequences("fig")
    assert onto("new.csv", "sku,title\n3,fig\n").sequences(3) == expected


def test_files_of_a_release_take_updates():
    shutil.copy(FOLDER / "v1-int64.trie", "a.trie")
    with refused("--offsets or --template, or --kind ids"):
        onto("new.csv", "3,5 7\n", "--id-column 1")
    assert onto("new.csv", "3,5 7\n", "--id-column 1 --offsets 100,200").sequences(3) == [
        [105, 207]
    ]
    shutil.copy(FOLDER / "v1-text.trie", "a.trie")
    with refused("--prefix"):
        onto("new.txt", "Rome\n", f"--tokenizer {GPT2}")
    assert onto("new.txt", "Rome\n", f"--tokenizer {GPT2} --prefix ' '").sequences("Rome") == [
        [10598]
    ]


def test_a_title_never_stands_in_for_an_id_of_text():
    first_build("old.csv", "sku,title\nA1,pear\n", f"{TEXT} --id-column sku")
    with refused("has no ids.*item 'A1' is not spelled as its id.*--id-column"):
        onto("new.txt", "plum\n")


def test_info_shows_the_build_and_the_end():
    first_build("old.csv", SHOP[0], BUILDS["around"][2])
    shown = CliRunner().invoke(app, "info a.trie").stdout
    assert r"--column 'title' --id-column 'sku' --kind 'text' --prefix ' ' --suffix '\n'" in shown
    ends = {"--suffix .": "not scored", "--suffix-ids 7": "not scored", "": "EOS or a mark"}
    for flags, end in ends.items():
        first_build("a.txt", "nail\nvise\n", f"{TEXT} {flags}")
        assert json.loads(CliRunner().invoke(app, "info a.trie --json").stdout)["end"] == end


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_an_update_by_root_keeps_the_owner_and_the_mode():
    first_build("old.csv", "1,1 2\n", "--id-column 1")
    os.chown("a.trie", 1234, 5678)
    os.chmod("a.trie", 0o640)
    onto("new.csv", "2,3 4\n")
    assert (found := os.stat("a.trie")).st_mode & 0o777 == 0o640
    assert (found.st_uid, found.st_gid) == (1234, 5678)


def test_the_next_write_deletes_what_a_killed_one_left_and_spares_a_live_one():
    killed = run(f"import os; os.fsync = lambda _: os.kill(os.getpid(), 9); {MAIN}")
    assert killed.returncode == -signal.SIGKILL and len([*Path().glob(".*.tmp")]) == 1
    with container.replacing(Path("a.trie")) as live:
        live.write(b"later")
        live.flush()
        Trie.from_sequences([[9]]).save("a.trie")
    assert Path("a.trie").read_bytes() == b"later" and not [*Path().glob(".*.tmp")]
