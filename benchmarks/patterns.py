"""Items inside JSON: how soon a schema is ready, and what a mask costs."""

import json
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import torch
import xgrammar

from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import EOS, titles, tokenizer
from gen_plugins import Detokenizer, Trie
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.vllm.catalogs.recipes import Model
from gen_plugins.vllm.catalogs.requests import Schema, TrieRequest
from gen_plugins.vllm.catalogs.resolver import Resolver
from gen_plugins.vllm.catalogs.store import Observer, TrieStore
from gen_plugins.vllm.engine.grammar import TrieGrammar


def schema(product, turn=0):
    """Each turn gives one that no cache holds."""
    fields = {"product": product, "count": {"type": "integer"}, f"note{turn}": {"type": "string"}}
    return json.dumps({"type": "object", "properties": fields, "required": list(fields)})


def run():
    own, names, turns = tokenizer(), titles(1_000_000), count(1)
    trie, detokenizer = Trie.from_strings(names, own), Detokenizer.from_tokenizer(own)
    model = Model(own, own.backend_tokenizer, detokenizer, (EOS,), len(own))
    with tempfile.TemporaryDirectory() as folder:
        trie.save(path := Path(folder, "titles.trie"))
        resolver = Resolver(TrieStore({"titles": path}, Observer()), model, one_machine=True)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(own))

    def ours(product, turn):
        matcher = resolver.resolve(TrieRequest(schema=Schema(schema(product, turn)))).matcher
        return TrieGrammar.of_pattern(
            Matcher(matcher.plan, matcher.tries, Lexicon.of(detokenizer)), (EOS,)
        )

    def stock(product, turn):
        xgrammar.Grammar.from_json_schema(text := schema(product, turn))  # vLLM's front end.
        return xgrammar.GrammarMatcher(compiler.compile_json_schema(text))

    table = Table(
        "Patterns",
        "An object of three fields, with SmolLM2's tokenizer, over a served trie of 1 million "
        "titles. Ready counts the work of vLLM's front end and of its engine, for a schema that "
        "is new to both; our front end compiles it too, for its check, but only afterwards. "
        "Outside an item, times are means over the other tokens of an answer. After a quote, we "
        "make the mask while accepting, to see whether an item begins.",
        ["", "Time", "Against", "Its time", "Ratio"],
    )

    def row(name, took, rival, limit, *, at_most=True):
        ratio = took["ours"] / took["rival"] if at_most else took["rival"] / took["ours"]
        shown = f"{ratio:.2f}× the time" if at_most else f"{ratio:,.0f}× as fast"
        table.rows.append([name, duration(took["ours"]), rival, duration(took["rival"]), shown])
        if limit:
            table.targets.append(Target(f"{name}, against {rival}", float(ratio), limit, at_most))

    item, string = {"type": "string", "x-trie": "titles"}, {"type": "string"}
    took = race(
        {"ours": lambda: ours(item, next(turns)), "rival": lambda: stock(string, next(turns))}
    )
    row("A schema with `x-trie`, ready", took, "a plain string there", 2)

    bitmask = torch.zeros(1, -(-len(own) // 32), dtype=torch.int32)
    opening, title = own.encode('{"product": "'), own.encode(names[0])
    inside, plain = ours(item, 0), TrieGrammar.of_trie(trie, (EOS,))
    assert inside.accept_tokens("", opening + title[:1]) and plain.accept_tokens("", title[:1])
    fills = {
        "ours": lambda: inside.fill_bitmask(bitmask, 0),
        "rival": lambda: plain.fill_bitmask(bitmask, 0),
    }
    row("A mask inside an item", race(fills, calls=2000), "the plain trie's", 3)

    rest = own.encode('", "count": 12, "note0": "Leave it with the neighbour at number nine."}')
    rival = stock(string, 0)
    assert inside.accept_tokens("", title[1:] + rest[:1])
    assert all(map(rival.accept_token, opening + title + rest[:1]))

    def outside(fill, accept, rollback):
        """The mean time of accepting a token, and of filling the mask after it."""
        clock, accepting, filling = time.perf_counter, 0, 0
        for token in rest[1:]:
            first = clock()
            assert accept(token)
            second = clock()
            fill(bitmask, 0)
            accepting, filling = accepting + second - first, filling + clock() - second
        rollback(len(rest) - 1)
        return np.array([accepting, filling]) / (len(rest) - 1)

    contenders = {
        "ours": (
            inside.fill_bitmask,
            lambda token: inside.accept_tokens("", [token]),
            inside.rollback,
        ),
        "rival": (rival.fill_next_token_bitmask, rival.accept_token, rival.rollback),
    }
    rounds = np.array([[outside(*each) for each in contenders.values()] for _ in range(300)])
    accepting, filling = (dict(zip(contenders, each, strict=True)) for each in rounds.min(0).T)
    row("A mask outside an item", filling, "xgrammar's", 1.5)
    row("Accepting a token there", accepting, "xgrammar's", None)

    def enum():
        first = 20_000 * (next(turns) % 50)
        return {"type": "string", "enum": names[first : first + 20_000]}

    took = race({"ours": lambda: ours(enum(), 0)}, rounds=3) | race(
        {"rival": lambda: stock(enum(), 0)}, rounds=1
    )
    row("An `enum` of 20,000 names, ready", took, "stock vLLM's xgrammar", 50, at_most=False)
    yield table


if __name__ == "__main__":
    show(run())
