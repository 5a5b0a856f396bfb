"""What a release built from the files of `corpus.py` is built again, with the same items.

`released.json` has a word for each case of each group:
    1:CRC   0.1.0 built these items.
    2:CRC   0.2.0 built these items, and 0.1.0 refused the file or misread it.
    0:CRC   Both misread or refused it, and these are the right items.
    !       A release misread it, or took a .txt for JSON, and it is now refused.
    -       Neither release built it, so nothing is promised.
The misreadings are listed in docs/catalogs.md. Never change a word that starts with 1 or 2.
"""

import json
import zlib
from pathlib import Path

import pytest

from gen_plugins import GenPluginsError
from tests.catalog.corpus import groups

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text("utf-8"))
GROUPS = groups()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("label", RELEASED)
def test_what_a_release_built_is_built_again(read, label):
    for (name, content, options), word in zip(GROUPS[label], RELEASED[label].split(), strict=True):
        if word == "!":
            with pytest.raises(GenPluginsError):
                read(name, content, **options)
        elif word != "-":
            items = [*read(name, content, **options).items()]
            crc = f"{zlib.crc32(json.dumps(items).encode()):08x}"
            assert crc == word[2:], (name, content, options, items)
