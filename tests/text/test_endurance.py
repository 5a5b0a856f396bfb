"""Sharing among threads and processes, and memory over long runs."""

import multiprocessing
import random
import sys
import tracemalloc
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import cycle, islice

from gen_plugins.text import Detokenizer
from tests.text.families import GPT2, hub_file, load
from tests.text.scenarios import TEXTS, stepped


def test_threads_share_a_detokenizer(gpt2):
    fresh = Detokenizer.from_pretrained(hub_file(GPT2))  # Its texts are made on first use.
    jobs = [random.Random(seed).choices(range(50257), k=20_000) for seed in range(8)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            texts = pool.map(lambda ids: "".join(stepped(fresh.stream(), ids)), jobs)
            assert list(texts) == list(map(gpt2.decode, jobs))
    finally:
        sys.setswitchinterval(interval)


def test_a_worker_process_takes_a_detokenizer(gpt2):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for detok, ids in ((gpt2, [15496, 995]), (load("rewriting").detok, [22557, 1526])):
            assert pool.submit(detok.decode, ids).result() == "Hello world"


def test_ten_million_tokens_leave_memory_flat(gpt2):
    ids = [*load("gpt2").encode(TEXTS[0] * 100 + TEXTS[4]), 100, -1, 50256]
    stream = gpt2.stream(stop=["👧 no", "🏽!"], stop_token_ids=[7], skip_special_tokens=True)
    stream.push(ids)
    tracemalloc.start()
    try:
        deque(map(stream.step, islice(cycle(ids), 10_000_000)), maxlen=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert stream.finish_reason is None
    assert peak < 16 * len(ids) + 10_000  # `cycle` copies the ids.


def test_a_hundred_thousand_streams_leave_memory_flat(gpt2):
    before = sys.getallocatedblocks()
    for _ in range(100_000):
        stream = gpt2.stream(prompt_ids=[15496, 172], stop="world")
        assert stream.push([253, 246, 995], logprobs=[0, 0, 0]).finish_reason == "stop"
    assert sys.getallocatedblocks() - before < 1000
