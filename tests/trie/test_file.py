import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from gen_plugins import Trie
from gen_plugins.trie import container
from tests.oracles import refused


@pytest.fixture
def path(tmp_path):
    trie = Trie.from_sequences([[1, 2, 3], [1, 4], [5], [1, 2, 6]], item_ids=["a", "b", "c", "d"])
    trie.save(tmp_path / "a.trie")
    return tmp_path / "a.trie"


def rewrite(path, **changes):
    """Change arrays, and keep the checksum valid."""
    arrays, metadata = container.read(path, mapped=False)
    for name, values in changes.items():
        dtype = arrays[name].dtype if name in arrays else np.int64
        arrays[name] = values if isinstance(values, np.ndarray) else np.array(values or [], dtype)
        if values is None:
            del arrays[name]
    container.write(path, arrays, {"ids": metadata["ids"]})


def test_is_a_safetensors_file_with_the_documented_arrays(path):
    arrays = {name: array.tolist() for name, array in load_file(path).items()}
    assert arrays["tokens"] == [0, 1, 5, 2, 4, 3, 6]
    assert arrays["offsets"] == [1, 3, 5, 5, 7, 7]
    assert arrays["reach"] == [1, 1, 0, 1, 0]
    assert arrays["item_nodes"] == [5, 4, 2, 6]


@pytest.mark.parametrize("mmap", [False, True])
def test_every_cut_and_every_altered_byte_is_caught(path, mmap):
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with refused("wrong length"):
            Trie.load(path, mmap=mmap)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with refused("checksum" if at > len(whole) - 150 else "a.trie"):
            Trie.load(path, mmap=mmap)


def test_a_newer_file_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    with refused("format version 2.*upgrade"):
        Trie.load(path)


def test_other_files_are_named_for_what_they_are(tmp_path):
    (tmp_path / "items.txt").write_text("one item\nanother\n")
    os.mkfifo(tmp_path / "pipe")
    with refused("items.txt is not a trie file"):
        Trie.load(tmp_path / "items.txt")
    with refused("cannot read .*gone", FileNotFoundError):
        Trie.load(tmp_path / "gone")
    for odd in (tmp_path, tmp_path / "pipe"):
        with refused("not a regular file", OSError):
            Trie.load(odd)
        with refused("not a regular file", OSError):
            Trie.from_sequences([[1]]).save(odd)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"tokens": None}, "tokens is missing"),
        ({"reach": np.zeros(5, np.int32)}, "reach has the wrong type"),
        ({"offsets": [1, 3, 5, 5, 7]}, "offsets has the wrong size"),
        ({"offsets": [1, 3, 9, 5, 7, 7]}, "offsets do not run in order"),
        ({"offsets": [1, 1, 5, 5, 7, 7]}, "do not form levels"),
        ({"tokens": [0, 5, 1, 2, 4, 3, 6]}, "out of order"),
        ({"tokens": [0, 1, 5, 2, 2, 3, 6]}, "out of order"),
        ({"tokens": [0, -1, 5, 2, 4, 3, 6]}, "outside the vocabulary"),
        ({"tokens": [0, 1, 5, 2, 4, 3, 99]}, "outside the vocabulary"),
        ({"reach": [1, 2, 0, 1, 0]}, "reach is wrong"),
        ({"reach": [2, 1, 1, 1, 0]}, "reach is wrong"),
        ({"reach": [0, 1, 0, 1, 0]}, "reach is wrong"),
        ({"item_nodes": [5, 4, 2, 7]}, "an item has no node"),
        ({"items_by_node": [2, 1, 0, 4]}, "names a missing item"),
        ({"items_by_id": [-1, 1, 0, 2]}, "names a missing item"),
        ({"id_starts": [0, 3, 2, 3, 4]}, "starts are wrong"),
    ],
)
def test_a_broken_structure_is_caught_behind_a_valid_checksum(path, changes, problem):
    rewrite(path, **changes)
    with refused(f"broken structure: .*{problem}"):
        Trie.load(path)


def test_unknown_arrays_are_ignored(path):
    rewrite(path, from_a_later_release=[1, 2, 3])
    assert Trie.load(path).lookup([1, 4]) == ["b"]


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os.close(-1)"])
def test_a_killed_or_failed_save_leaves_the_old_file_whole(path, ending):
    script = (
        "import os, sys; from gen_plugins import Trie\n"
        f"os.fsync = lambda _: {ending}\n"
        "Trie.from_sequences([[9]]).save(sys.argv[1])"
    )
    before = path.read_bytes()
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    if result.returncode != -signal.SIGKILL:
        assert "cannot write" in result.stderr
        assert list(path.parent.iterdir()) == [path]


def test_saving_over_a_mapped_trie_leaves_it_usable(path):
    mapped = Trie.load(path, mmap=True)
    Trie.from_sequences([[9]]).save(path)
    assert mapped.lookup([1, 2, 6]) == ["d"]
    assert Trie.load(path).next_tokens([]) == [9]
