"""Our text code inside vLLM and transformers, beside their own. No model runs."""

import random
from functools import partial

from benchmarks.text_inputs import check_same, trim, workloads
from benchmarks.timing import Table, Target, duration, race, show
from tests.text import families
from tests.vllm.text.front_end import engine_output, request, stock, vllm_tokenizer, with_logprobs

FAMILIES = {
    "byte-level BPE": "gpt2",
    "byte-fallback BPE": "byte-fallback",
    "Unigram": "unigram",
    "WordPiece": "wordpiece",
    "Tekken": "tekken",
}
STOPS = ["\n\nHuman:", "</answer>", "Observation:", " the end of it"]
PROMPT = "Tell me all that you know, and take your time."
LENGTH = 1000


def cases(*titles):
    for title in titles or FAMILIES:
        tokenizer = vllm_tokenizer(FAMILIES[title])
        for workload, ids in workloads(FAMILIES[title]).items():
            yield f"{title}, {workload}", workload, tokenizer, ids[:LENGTH]


def add_row(table, case, timed, count):
    ours, theirs = timed["ours"] / count, timed["theirs"] / count
    table.rows.append([case, duration(ours), duration(theirs), f"{theirs / ours:.1f}×"])
    return theirs / ours


def stream_deltas(detokenizer, steps):
    texts = []
    for ids in steps:
        detokenizer.update(ids, False)
        texts.append(detokenizer.get_next_output_text(False, True))
    return texts


def update_table():
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    table = Table(
        "vLLM: a request's text",
        f"Time a token for `update` plus `get_next_output_text`, in delta mode, over {LENGTH:,} "
        "tokens. It includes making the request's object.",
        ["Tokenizer and input", "gen-plugins", "vLLM", "Ratio"],
    )
    makers = {"ours": IncrementalDetokenizer.from_new_request}
    with stock():
        makers["theirs"] = IncrementalDetokenizer.from_new_request
    ratios = {"": {}, ", four stop strings": {}}
    for case, workload, tokenizer, ids in cases():
        steps = [[token_id] for token_id in ids]
        for label, found in ratios.items():
            asked = request(tokenizer.encode(PROMPT), stop=STOPS if label else None)

            def work(make, tokenizer=tokenizer, asked=asked, steps=steps):
                return stream_deltas(make(tokenizer, asked), steps)

            check_same("vLLM", workload, work(makers["theirs"]), work(makers["ours"]))
            timed = race({name: partial(work, make) for name, make in makers.items()}, rounds=5)
            found[case + label] = add_row(table, case + label, timed, len(steps))
    table.targets = [
        Target(f"vLLM's update{key}, worst case", min(ratios[key].values()), 8) for key in ratios
    ]
    return trim(table, ratios[""] | ratios[", four stop strings"])


def logprob_table():
    from vllm.v1.engine.logprobs import LogprobsProcessor

    table = Table(
        "vLLM: logprobs",
        "Time a position for `LogprobsProcessor.update_from_output` with the top 20, which are "
        "drawn from the same input. The last column is what vLLM gains with its text turned off.",
        ["Tokenizer and input", "gen-plugins", "vLLM", "Ratio", "With no text"],
    )
    ratios, rng = {}, random.Random(0)
    for case, _, tokenizer, ids in cases():
        steps = [with_logprobs(engine_output([i]), [rng.sample(ids, 20)]) for i in ids[:100]]
        asked = request(tokenizer.encode(PROMPT), logprobs=20)

        def work(tokenizer, asked=asked, steps=steps):
            processor = LogprobsProcessor.from_new_request(tokenizer, asked)
            for step, more in steps:
                processor.update_from_output(step, **more)
            return [entry for position in processor.logprobs for entry in position.values()]

        best = {}
        for _ in range(4):
            timed = race({"ours": partial(work, tokenizer), "bare": partial(work, None)}, rounds=2)
            with stock():
                timed |= race({"theirs": partial(work, tokenizer)}, rounds=2)
                theirs = work(tokenizer)
            best = {name: min(seconds, best.get(name, seconds)) for name, seconds in timed.items()}
        check_logprobs(work(tokenizer), theirs)
        ratios[case] = add_row(table, case, best, len(steps))
        table.rows[-1].append(f"{best['theirs'] / best['bare']:.1f}×")
    table.targets = [Target("vLLM's logprob processing, worst case", min(ratios.values()), 5)]
    return trim(table, ratios)


def check_logprobs(ours, theirs):
    """Words must agree, but for WordPiece's marks. Partial characters differ on purpose."""
    for our, their in zip(ours, theirs, strict=True):
        word = our.decoded_token.strip()
        same = not (word.isascii() and word.isalpha()) or word == their.decoded_token.strip(
            " #\n\t\r"
        )
        if not same or (our.logprob, our.rank) != (their.logprob, their.rank):
            raise AssertionError(f"vLLM gives {their}, and we give {our}")


def streamer_table():
    import torch
    import transformers

    from gen_plugins.hf import streamers

    table = Table(
        "transformers: TextStreamer",
        "Time a token for `put`, with the text collected and not printed, and a line break every "
        "20 tokens. The stock streamer decodes its whole line at each step.",
        ["Tokenizer and input", "gen-plugins", "transformers", "Ratio"],
    )
    ratios = []
    for case, workload, tokenizer, ids in cases("byte-level BPE", "byte-fallback BPE"):
        detok, newline = (
            families.load(FAMILIES[case.split(",")[0]]).detok,
            tokenizer.encode("\n")[-1],
        )
        tensors, stream = [], detok.stream()
        for place, token_id in enumerate(ids[:1000], 1):
            whole = stream.step(token_id) and not detok.token_text(token_id).startswith("bytes:")
            tensors += torch.tensor([[token_id], [newline]][: 1 + bool(whole and place % 20 == 0)])

        def work(module, tokenizer=tokenizer, tensors=tensors):
            streamer, texts = module.TextStreamer(tokenizer), []
            streamer.on_finalized_text = lambda text, stream_end=False: texts.append(text)
            for tensor in tensors:
                streamer.put(tensor)
            streamer.end()
            return "".join(texts)

        if workload == "English":  # On split characters, the stock streamer repeats or drops text.
            check_same("TextStreamer", workload, work(transformers), work(streamers))
        timed = race({"ours": partial(work, streamers), "theirs": partial(work, transformers)})
        ratios.append(add_row(table, case, timed, len(tensors)))
    table.targets = [Target("transformers' TextStreamer, worst case", min(ratios), 5)]
    return table


def run():
    vllm_tokenizer("gpt2")  # Sets up vLLM, and installs the plugins.
    for table in (update_table, logprob_table, streamer_table):
        yield table()


if __name__ == "__main__":
    show(run())
