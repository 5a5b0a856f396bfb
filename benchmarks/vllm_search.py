"""A beam search in a real vLLM: what it computes, and what it costs the host."""

import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.rig import llm_options, tiny_llama, use_cpu

use_cpu()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from tokenizers import Tokenizer, models  # noqa: E402
from transformers import TokenizersBackend  # noqa: E402
from triton.runtime.interpreter import GridExecutor  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.sampling_params import BeamSearchParams  # noqa: E402

from benchmarks import workloads  # noqa: E402
from benchmarks.timing import Table, Target, duration, show  # noqa: E402
from benchmarks.workloads import LEVELS, semantic_ids  # noqa: E402
from gen_plugins import Trie  # noqa: E402
from gen_plugins.runtime import output_layer  # noqa: E402
from gen_plugins.vllm import search  # noqa: E402
from gen_plugins.vllm.frontend.front_end import front_end_of  # noqa: E402
from gen_plugins.vllm.worker import sampler  # noqa: E402

VOCABULARY = 2048  # Small, since Triton's interpreter pays for each logit.
USERS, SMALL_CATALOG = 1000, 12_000
WORKER, STEPS, STOCK = "One request", "As steps (the fallback)", "Stock vLLM, unconstrained"


class Meter:
    """Counts the model's tokens and passes, and times all but what a GPU would do."""

    def __init__(self, llm, clock=time.perf_counter):
        self._clock = clock
        engine = llm.llm_engine.engine_core.engine_core
        self._model = engine.model_executor.driver_worker.model_runner.model
        self.tokens = self.passes = self._depth = self._on_device = self.host = 0

    def _left_out(self, function):
        def timed(*args, **kwargs):
            self._depth, start = self._depth + 1, self._clock()
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self._on_device += 0 if self._depth else self._clock() - start

        return timed

    def _count(self, _, __, kwargs):
        self.tokens, self.passes = self.tokens + len(kwargs["positions"]), self.passes + 1

    @contextmanager
    def running(self):
        model = self._model
        on_device = [(GridExecutor, "__call__"), (model, "forward"), (model, "compute_logits")]
        on_device += [(torch, "topk"), (output_layer, "log_totals")]
        on_device += [(sampler, "log_totals"), (sampler, "shortlist")]
        with ExitStack() as stack:
            for owner, name in on_device:
                stack.enter_context(patch.object(owner, name, self._left_out(getattr(owner, name))))
            stack.enter_context(model.register_forward_pre_hook(self._count, with_kwargs=True))
            start = self._clock()
            yield
            self.host = self._clock() - start - self._on_device


def measure(llm, way, trie, width, prompt_tokens, limit):
    """From the request's arrival to its answer, with nothing in the prefix cache."""
    ids = np.random.default_rng(0).integers(10, VOCABULARY, prompt_tokens).tolist()
    prompts, meter, found = [{"prompt_token_ids": ids}], Meter(llm), None
    front_end = front_end_of(llm.llm_engine)
    front_end.why_steps = None if way == WORKER else way
    llm.reset_prefix_cache()
    with meter.running():
        if way == STOCK:
            llm.beam_search(prompts, BeamSearchParams(width, limit, ignore_eos=True))
        else:
            (hits,) = search(llm, trie, prompts, num_beams=width, max_new_tokens=limit)
            found = {tuple(hit.token_ids) for hit in hits}
    return meter, found


def many_short_prompts(llm):
    """A batch of users, each with a history of 30 tokens and those items excluded."""
    rng, meter = np.random.default_rng(0), Meter(llm, time.process_time)
    histories = rng.integers(10, VOCABULARY, (USERS, 30)).tolist()
    seen = rng.integers(0, SMALL_CATALOG, (USERS, 8)).tolist()
    front_end_of(llm.llm_engine).why_steps = None
    llm.reset_prefix_cache()
    with meter.running():
        search(llm, "small", [{"prompt_token_ids": ids} for ids in histories], exclude=seen)
    return meter


def the_same_as_plain_requests(llm):
    """What vLLM itself spends on as many prompts, with one token each and no trie."""
    histories = np.random.default_rng(0).integers(10, VOCABULARY, (USERS, 30)).tolist()
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    llm.reset_prefix_cache()
    with (meter := Meter(llm, time.process_time)).running():
        llm.generate([{"prompt_token_ids": ids} for ids in histories], params, use_tqdm=False)
    return meter


def compare(llm, ways, *case):
    """The best of five runs for the one request. The others take minutes here, and run once."""
    runs = {
        way: [measure(llm, way, *case) for _ in range(5 if way == WORKER else 1)] for way in ways
    }
    assert STEPS not in ways or runs[WORKER][0][1] == runs[STEPS][0][1]
    return {
        way: min((meter for meter, _ in own), key=lambda m: m.host) for way, own in runs.items()
    }


def start(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    tokenizer = TokenizersBackend(tokenizer_object=words, eos_token="w2")
    model = tiny_llama(folder / "model", tokenizer, max_position_embeddings=2048)
    # Real titles' tokens, folded into the small vocabulary.
    titles = workloads.tokenizer()(workloads.product_titles(4000)).input_ids
    catalogs = {
        "ids": semantic_ids(1_000_000),
        "small": semantic_ids(SMALL_CATALOG),
        "titles": [[10 + token % (VOCABULARY - 10) for token in title] for title in titles],
    }
    for name, sequences in catalogs.items():
        Trie.from_sequences(sequences).save(folder / name)
    settings = {"gen_plugins": {"tries": {name: folder / name for name in catalogs}}}
    options = llm_options(max_model_len=2048, max_num_seqs=256, max_logprobs=1024)
    return LLM(model, additional_config=settings, **options)


def run():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        llm = start(Path(folder))
        usual = compare(llm, (WORKER, STEPS, STOCK), "ids", 128, 500, LEVELS)
        wide = compare(llm, (WORKER, STEPS, STOCK), "ids", 512, 2000, LEVELS)
        titles = compare(llm, (WORKER, STEPS), "titles", 128, 64, None)
        batch, plain = many_short_prompts(llm), the_same_as_plain_requests(llm)
    yield Table(
        "Many short prompts in vLLM",
        f"{USERS:,} prompts of 30 tokens, at 10 beams over {SMALL_CATALOG:,} IDs, each with "
        "its own `exclude` of 8. Host time is CPU time, less the model and what would be GPU "
        "kernels.",
        ["", "Tokens computed", "Passes", "Host time for a prompt"],
        [
            [name, f"{own.tokens:,}", own.passes, duration(own.host / USERS)]
            for name, own in (("`search`", batch), ("vLLM alone: one token, no trie", plain))
        ],
    )
    cases = {"128 beams, 500 tokens": usual, "512 beams, 2,000 tokens": wide, "Titles": titles}
    yield Table(
        "A beam search in vLLM",
        "A real engine on a tiny model, with blocks of 32 and `max_num_seqs` 256. The catalogs are "
        "1 million IDs, and 4,000 titles of 20 to 40 tokens at 128 beams. Host time runs from the "
        "request to its answer, less the time in the model and in what would be GPU kernels. The "
        "one request's ranking is counted, although on a GPU a wide step's is done there.",
        ["Search", "", "Tokens computed", "Passes", "Host time", "Against one request"],
        [
            [
                case,
                way,
                f"{m.tokens:,}",
                m.passes,
                duration(m.host),
                f"{m.host / ways[WORKER].host:.0f}×",
            ]
            for case, ways in cases.items()
            for way, m in ways.items()
        ],
        [
            Target(
                "vLLM, 128 beams: tokens, against the least", usual[WORKER].tokens / 884, 1.1, True
            ),
            Target("vLLM, 128 beams: host time", 1000 * usual[WORKER].host, 9, True, " ms"),
            Target("vLLM, 128 beams: host time saved", usual[STEPS].host / usual[WORKER].host, 20),
            Target("vLLM, 512 beams: host time saved", wide[STEPS].host / wide[WORKER].host, 60),
            Target("vLLM, titles: passes", titles[WORKER].passes, 10, True, ""),
        ],
    )


if __name__ == "__main__":
    show(run())
