"""`step` and `decode`, beside tokenizers, tiktoken and gigatoken.

tokenizers 1.0 cannot share an environment with transformers, so this module runs itself again in
.venv-tokenizers1, and times our code there too.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import tokenizers

from benchmarks.text_inputs import JSON_FAMILIES, check_same, trim, workloads
from benchmarks.timing import Table, Target, duration, race, show
from tests.text import families

ROOT = Path(__file__).parents[1]
OLD, NEW = "tokenizers 0.23", "tokenizers 1.0"
OTHER_FAMILIES = {"rank file": "tiktoken", "SentencePiece": "sentencepiece-bpe", "Tekken": "tekken"}


def our_steps(detok, runs):
    for ids in runs:
        step = detok.stream().step
        for token_id in ids:
            step(token_id)


def old_steps(tokenizer, runs):
    for ids in runs:
        step = tokenizers.decoders.DecodeStream().step
        for token_id in ids:
            step(tokenizer, token_id)


def new_steps(tokenizer, runs):
    for ids in runs:
        step = tokenizer.decode_stream().step
        for token_id in ids:
            step(token_id)


def split_where_it_raises(tokenizer, ids):
    """Runs of ids that `DecodeStream` gets through, and their text."""
    runs, texts, step = [], [], None
    for token_id in ids:
        if step is None:
            runs.append([])
            if hasattr(tokenizer, "decode_stream"):
                step = tokenizer.decode_stream().step
            else:
                step = partial(tokenizers.decoders.DecodeStream().step, tokenizer)
        try:
            texts.append(step(token_id) or "")
            runs[-1].append(token_id)
        except Exception:
            step = None
    return runs, "".join(texts)


def per_token(contenders, ids):
    times = race(contenders, calls=2, warm=True)
    return {name: seconds / len(ids) for name, seconds in times.items()}


def measure_tokenizers():
    """Seconds a token as {"step" or "decode": {"family, workload": [ours, the library's]}}."""
    results = {"step": {}, "decode": {}}
    for title, (name, file) in JSON_FAMILIES.items():
        family, rival = (
            families.load(name),
            families.ready(tokenizers.Tokenizer.from_file(str(file()))),
        )
        for workload, ids in workloads(name).items():
            for job, timed in compare(family.detok, rival, workload, ids).items():
                results[job][f"{title}, {workload}"] = list(timed.values())
    return results


def compare(detok, rival, workload, ids):
    runs, text = split_where_it_raises(rival, ids)
    check_same("DecodeStream", workload, text, "".join(map(detok.stream().step, ids)))
    check_same("tokenizers", workload, rival.decode(ids, False), detok.decode(ids))
    their_steps = new_steps if hasattr(rival, "decode_stream") else old_steps
    steps = {"ours": partial(our_steps, detok, runs), "theirs": partial(their_steps, rival, runs)}
    bulk = {"ours": lambda: detok.decode(ids), "theirs": lambda: rival.decode(ids, False)}
    return {"step": per_token(steps, ids), "decode": per_token(bulk, ids)}


def other_rivals(name, family):
    """The bulk decoders beside `tokenizers` that read this family, each giving a str."""
    import gigatoken

    def as_text(tokenizer):
        return lambda ids: tokenizer.decode(ids).decode(errors="replace")

    if name == "gpt2":
        from tiktoken import Encoding

        ranks = {family.detok.token_bytes(i): i for i in range(family.size)}
        own = Encoding(name, pat_str=families.WORDS, mergeable_ranks=ranks, special_tokens={})
        giga = gigatoken.Tokenizer(families.hub_file(families.GPT2))
        return {"tiktoken": own.decode, "gigatoken": as_text(giga)}
    if name == "byte-fallback":
        return {"gigatoken": as_text(gigatoken.Tokenizer.from_sentencepiece(families.V1))}
    if name == "tiktoken":
        return {"tiktoken": family.decode}  # gigatoken refuses this rank file.
    own = {"sentencepiece-bpe": "sentencepiece", "tekken": "mistral-common"}
    return {own[name]: family.decode} if name in own else {}


def ratio(ours, theirs):
    return f"{duration(theirs)} ({theirs / ours:.1f}×)"


def worst_family(name, results, workload, limit):
    ratios = [theirs / ours for case, (ours, theirs) in results.items() if case.endswith(workload)]
    return Target(f"{name}, {workload}, worst family", min(ratios), limit)


def step_table(old, new):
    table = Table(
        "Streaming, one token a call",
        "Time a token for `stream.step` in a Python loop, beside `DecodeStream.step`, both "
        "with warm caches. Each ratio is to our time in the same process. Where a rival raises, "
        "both start a new stream.",
        ["Tokenizer and input", "gen-plugins", OLD, NEW],
    )
    for case, (ours, theirs) in old.items():
        table.rows.append([case, duration(ours), ratio(ours, theirs), ratio(*new[case])])
    for rival, results, workload, limit in [
        (OLD, old, "English", 20),
        (OLD, old, "mixed scripts", 12),
        (NEW, new, "English", 5),
        (NEW, new, "mixed scripts", 5),
        (NEW, new, "random ids", 5),
    ]:
        table.targets.append(worst_family(f"Step against {rival}", results, workload, limit))
    return trim(table, {case: theirs / ours for case, (ours, theirs) in new.items()})


def decode_table(old, new):
    table = Table(
        "Decoding in bulk",
        "Time a token to turn a list of 20,000 ids into a str, with warm caches. Each ratio is to "
        "our time in the same process. gigatoken returns bytes, so its time includes "
        "`bytes.decode`.",
        ["Tokenizer and input", "gen-plugins", OLD, NEW, "Others"],
    )
    closest = {case: theirs / ours for case, (ours, theirs) in new.items()}
    names = {title: name for title, (name, _) in JSON_FAMILIES.items()} | OTHER_FAMILIES
    for title, name in names.items():
        family = families.load(name)
        rivals = other_rivals(name, family)
        for workload, ids in workloads(name).items():
            for rival, decode in rivals.items():
                check_same(rival, workload, decode(ids), family.detok.decode(ids))
            contenders = {"ours": family.detok.decode, **rivals}
            timed = per_token({key: partial(call, ids) for key, call in contenders.items()}, ids)
            ours, case = timed.pop("ours"), f"{title}, {workload}"
            closest[case] = min([closest.get(case, 1e9), *(t / ours for t in timed.values())])
            hub = [ratio(*results[case]) if case in results else "" for results in (old, new)]
            others = ", ".join(f"{key} {ratio(ours, seconds)}" for key, seconds in timed.items())
            table.rows.append([case, duration(ours), *hub, others])
    table.targets = [
        *(
            worst_family(f"Decode against {OLD}", old, workload, 30)
            for workload in workloads("gpt2")
        ),
        Target(
            f"Decode against {NEW}, tiktoken and gigatoken, worst case", min(closest.values()), 2
        ),
    ]
    return trim(table, closest)


def run():
    command = [ROOT / ".venv-tokenizers1/bin/python", "-m", "benchmarks.text_core", "--json"]
    new, old = json.loads(subprocess.check_output(command, cwd=ROOT)), measure_tokenizers()
    yield step_table(old["step"], new["step"])
    yield decode_table(old["decode"], new["decode"])


if __name__ == "__main__":
    if sys.argv[1:] == ["--json"]:
        print(json.dumps(measure_tokenizers()))
    else:
        show(run())
