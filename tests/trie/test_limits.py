"""Input past a limit is refused before memory is spent on it."""

import subprocess
import sys

import pytest

SCRIPT = """
import json, resource, sys
import numpy as np
from gen_plugins import GenPluginsError, Trie

def sparse_file(start, size):
    with open(sys.argv[1], "wb") as file:
        file.write(start)
        file.truncate(size)
    return sys.argv[1]

def claiming(size):
    metadata = {"format": "gen-plugins-trie", "version": "1", "checksum": ""}
    text = json.dumps({"__metadata__": metadata, "tokens": {"data_offsets": [0, size]}}).encode()
    return len(text).to_bytes(8, "little") + text

resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
try:
    %s
except GenPluginsError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Trie.from_sequences(np.broadcast_to(1, (2**31, 4)))", "over the limit of 2,147,483,647"),
        ("Trie.from_sequences(np.broadcast_to(1, (10**6, 65_001)))", "the limit is 65,000"),
        ("Trie.load(sparse_file((2**32).to_bytes(8, 'little') + b'{', 2**33))", "not a trie file"),
        ("Trie.load(sparse_file(claiming(2**50), 4096))", "wrong length"),
    ],
)
def test_is_refused_under_a_memory_cap(tmp_path, call, message):
    command = [sys.executable, "-c", SCRIPT % call, tmp_path / "a.trie"]
    assert message in subprocess.check_output(command, text=True)
