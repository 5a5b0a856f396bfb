import pytest

from gen_plugins import Trie
from tests.catalog.support import ENCODER, items_of


@pytest.fixture
def read(tmp_path):
    """The items of a catalog file that holds `content`: text, bytes, or what a function writes."""

    def read(name, content, **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return items_of(Trie.from_catalog(path, **{"tokenizer": ENCODER} | options))

    return read
