import json
from itertools import product

import pytest
from gen_plugins.entrypoints.cli import app
from typer.testing import CliRunner

from gen_plugins import GenPluginsError, Trie


class Shop:
    """A tiny model and a catalog, in which "twin" shares item 0's sequence and 1 has two."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, TokenizersBackend

        from fuzz.catalog_files import tokenizer_json
        from tests.rig import tiny_llama

        (folder / "tokenizer.json").write_text(tokenizer_json())
        self.tokenizer = TokenizersBackend(
            tokenizer_file=str(folder / "tokenizer.json"), eos_token="<eos>"
        )
        self.folder, self.path = folder, folder / "shop.trie"
        self.model = tiny_llama(folder / "model", self.tokenizer)
        self.twin = AutoModelForCausalLM.from_pretrained(self.model)
        rows = list(product(range(10, 16), range(20, 24), range(30, 33)))
        ids = [*range(len(rows)), "twin", 1]
        cheap = [n % 2 == 0 for n in range(len(ids))]
        self.trie = Trie.from_sequences(
            [*rows, rows[0], (16, 20, 30)], item_ids=ids, attributes={"cheap": cheap}
        )
        self.trie.save(self.path)

    def ranking(self, prompt, **filters):
        """Every hit, best first: with a beam for each sequence, nothing is pruned."""
        return self.hits(prompt, filters, num_beams=len(self.trie))

    def hits(self, prompt, filters=None, **options):
        from gen_plugins import hf

        return hf.search(self.twin, self.trie.filter(**filters or {}), [prompt], **options)[0]

    def input(self, *lines):
        """The flag for a file of these lines. Text is written as it is."""
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (path := self.folder / "input.jsonl").write_text("\n".join(texts))
        return "--input", path

    def run(self, command, *flags):
        """Run the command in this process. Its `exception` is the error that ended it."""
        result = CliRunner().invoke(app, list(map(str, [command, self.model, self.path, *flags])))
        if not isinstance(result.exception, GenPluginsError | None):
            raise AssertionError(result.output) from result.exception
        return result


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))
