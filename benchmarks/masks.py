"""Masking a batch of logits on the CPU, beside a callback and two grammar engines."""

import sys
import time

import llguidance
import llguidance.torch
import torch
import xgrammar
from transformers import PrefixConstrainedLogitsProcessor

from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import (
    EOS,
    WIDE_VOCABULARY,
    allowed_tokens_fn,
    dict_trie,
    semantic_ids,
)
from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits

ROWS, DEPTH = 128, 1
# The grammars name tokens by id, but both engines want a spelling for each.
SPELLINGS = [f"[{token}]" for token in range(WIDE_VOCABULARY)]


def in_place():
    ids = semantic_ids(1_000_000)
    trie, tokens = Trie.from_sequences(ids), torch.from_numpy(ids[:ROWS, :DEPTH]).long()
    callback = allowed_tokens_fn(dict_trie(ids.tolist()), 0, EOS)
    stock, lengths = PrefixConstrainedLogitsProcessor(callback, ROWS), torch.full((ROWS,), DEPTH)
    rows, targets = [], []
    for dtype in (torch.float32, torch.bfloat16):
        logits, scratch = torch.randn(2, ROWS, WIDE_VOCABULARY, dtype=dtype)
        expected = stock(tokens, logits)
        mask_logits(logits, trie, tokens, lengths, EOS)
        assert torch.equal(logits, expected)
        bits = (expected.isfinite().view(ROWS, -1, 32).long() << torch.arange(32)).sum(2).int()
        times = race(
            {
                "`fill_`": lambda x=scratch: x.fill_(-torch.inf),
                "`mask_logits`": lambda x=logits: mask_logits(x, trie, tokens, lengths, EOS),
                "`apply_bitmask`": lambda x=logits, b=bits: apply_bitmask(x, b),
                "xgrammar's bitmask kernel": (
                    lambda x=logits, b=bits: xgrammar.apply_token_bitmask_inplace(x, b)
                ),
                "`prefix_allowed_tokens_fn`": lambda x=logits: stock(tokens, x),
            },
            calls=3,
        )
        assert torch.equal(logits, expected)
        fill, name = times["`fill_`"], str(dtype).removeprefix("torch.")
        rows += [[name, way, duration(t), f"{t / fill:.2f}×"] for way, t in times.items()]
        targets.append(
            Target(f"Mask ({name}), against fill_", times["`mask_logits`"] / fill, 1.5, True)
        )
    return Table(
        "Masking logits on the CPU",
        "128 rows × 151,936 logits, 1 million IDs, each row one token in with 256 ways on.",
        ["Type", "", "Time", "Against `fill_`"],
        rows,
        targets,
    )


def with_trie(ids):
    def ready():
        return Trie.from_sequences(ids)

    def step(trie, logits, tokens):
        mask_logits(logits, trie, tokens, torch.full((ROWS,), DEPTH), EOS)

    return ready, step


def choice_of(ids, form):
    return " | ".join(" ".join(map(form.format, row)) for row in ids.tolist())


def with_xgrammar(ids):
    info = xgrammar.TokenizerInfo(SPELLINGS, stop_token_ids=[EOS])
    compiler, text = (
        xgrammar.GrammarCompiler(info, max_threads=1),
        f"root ::= {choice_of(ids, 'Token({})')}",
    )
    bitmask = xgrammar.allocate_token_bitmask(ROWS, WIDE_VOCABULARY)

    def step(grammar, logits, tokens):
        for row, history in enumerate(tokens.tolist()):
            matcher = xgrammar.GrammarMatcher(grammar)
            assert all(map(matcher.accept_token, history))
            matcher.fill_next_token_bitmask(bitmask, row)
        apply_bitmask(logits, bitmask)

    return lambda: compiler.compile_grammar(text), step


class Spelled:
    """The tokenizer that llguidance asks for."""

    eos_token_id, bos_token_id, special_token_ids = EOS, None, (EOS,)
    tokens = [spelling.encode() for spelling in SPELLINGS]  # noqa: RUF012

    def __call__(self, text):
        text = text.decode() if isinstance(text, bytes) else text
        return [int(part[1:]) for part in text.split("]")[:-1] if part[1:].isdigit()]


def with_llguidance(ids):
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Spelled()))
    text = f"start: {choice_of(ids, '<[{}]>')}"
    bitmask = llguidance.torch.allocate_token_bitmask(ROWS, WIDE_VOCABULARY)

    def ready():
        matcher = llguidance.LLMatcher(tokenizer, text, log_level=0)
        if matcher.is_error():
            raise OverflowError(matcher.get_error())
        return matcher

    def step(start, logits, tokens):
        for row, history in enumerate(tokens.tolist()):
            matcher = start.deep_copy()
            matcher.consume_tokens(history)
            llguidance.torch.fill_next_token_bitmask(matcher, bitmask, row)
            if matcher.is_error():
                raise OverflowError(matcher.get_error())
        apply_bitmask(logits, bitmask)

    return ready, step


def grammar_engines():
    rows, engines = (
        [],
        {"trie": with_trie, "xgrammar": with_xgrammar, "llguidance": with_llguidance},
    )
    for count in (200, 1000, 10_000, 100_000, 1_000_000):
        ids = semantic_ids(count)
        tokens, expected = torch.from_numpy(ids[:ROWS, :DEPTH]).long(), None
        for name, engine in list(engines.items()):
            (ready, step), logits = engine(ids), torch.zeros(ROWS, WIDE_VOCABULARY)
            try:
                start = time.perf_counter()
                compiled = ready()
                seconds = time.perf_counter() - start
                times = race({name: lambda s=step, a=(compiled, logits, tokens): s(*a)}, rounds=3)
            except OverflowError as error:
                print(name, count, str(error)[:200], file=sys.stderr)
                rows.append([f"{count:,}", name, "over its default limits", "", ""])
                del engines[name]
                continue
            expected = logits if expected is None else expected
            same = "yes" if torch.equal(logits, expected) else "no"
            rows.append([f"{count:,}", name, duration(seconds), duration(times[name]), same])
            if name != "trie" and seconds + times[name] > 2:
                del engines[name]
    return Table(
        "Beside grammar engines",
        "The same IDs as one grammar of token ids. A step masks 128 × 151,936 logits, each row "
        "from its own one-token history, as beams that swap parents need. Their masks "
        "are applied by our kernel, the faster here. An engine is dropped "
        "once it refuses a size or takes over 2 s for it.",
        ["IDs", "", "Ready in", "A step", "Same mask"],
        rows,
    )


def run():
    torch.set_num_threads(1)
    yield in_place()
    yield grammar_engines()


if __name__ == "__main__":
    show(run())
