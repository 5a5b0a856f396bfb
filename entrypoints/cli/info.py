"""`gen-plugins info`."""

import json

from gen_plugins.catalog.options import Options
from gen_plugins.catalog.record import as_flags
from gen_plugins.trie.facts import describe

from .flags import AsJson, TrieFile
from .output import listed, print_table


def info(trie: TrieFile, as_json: AsJson = False) -> None:
    """Check a trie file, and show its size and shape."""
    facts = describe(trie)
    if as_json:
        print(json.dumps(facts))
        return
    levels, facts["attributes"] = facts.pop("levels"), listed(facts["attributes"])
    if (built := facts["build"]) is None:
        facts["build"] = "not recorded"
    else:
        shown = {name: v for name, v in built.items() if name in ("tokenizer", *vars(Options()))}
        facts["build"] = as_flags(shown) or "from token ids"
    print_table(
        (name.replace("_", " "), f"{value:,}" if type(value) is int else value or "none")
        for name, value in facts.items()
    )
    print()
    rows = (
        (n, f"{v['nodes']:,}", f"{v['mean_fan_out']:,.1f}", f"{v['max_fan_out']:,}")
        for n, v in enumerate(levels)
    )
    print_table(rows, ("level", "nodes", "mean fan-out", "max fan-out"))
