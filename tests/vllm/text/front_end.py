"""Drives vLLM's real output processing in this process, with the text plugins on or off."""

import inspect
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
from gen_plugins.entrypoints import vllm_plugins

from gen_plugins.vllm.compat.hooks import Wraps
from gen_plugins.vllm.compat.ledger import LEDGER
from tests.rig import use_cpu
from tests.text import families


@cache
def install():
    use_cpu()
    vllm_plugins.register_detokenizer()
    vllm_plugins.register_token_text()


@contextmanager
def stock():
    """vLLM as it is without the text plugins."""
    install()
    with ExitStack() as stack:
        for target in (*LEDGER["detokenizer"], *LEDGER["token_text"]):
            if not isinstance(target, Wraps) or not target.exists():
                continue
            owner, name, found = target.find()
            original = inspect.unwrap(getattr(found, "__func__", found))
            decorated = isinstance(found, classmethod | staticmethod)
            stack.enter_context(
                patch.object(owner, name, type(found)(original) if decorated else original)
            )
        yield


def load_tokenizer(name, **options):
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(str(name), **options)


def mistral(file, name):
    shutil.copy(file, families.scratch(name) / name)
    return load_tokenizer(families.scratch(name), tokenizer_mode="mistral")


def cached(tokenizer):
    from vllm.tokenizers.hf import get_cached_tokenizer

    return get_cached_tokenizer(tokenizer)


TOKENIZERS = {
    "gpt2": lambda: load_tokenizer(families.GPT2),
    "smollm": lambda: load_tokenizer(families.SMOL),
    "unigram": lambda: load_tokenizer(families.T5),
    "wordpiece": lambda: load_tokenizer(families.BERT),
    "byte-fallback": lambda: cached(families.llama_v1()),
    "kimi": lambda: cached(families.kimi_class()),
    "tekken": lambda: mistral(families.TEKKEN, "tekken.json"),
    "mistral-v3": lambda: mistral(families.V3, "tokenizer.model.v3"),
    "byt5": lambda: cached(families.byt5()),
}


@cache
def vllm_tokenizer(name):
    install()
    return TOKENIZERS[name]()


def request(prompt_ids, name="request", **settings):
    """Without `prompt_ids`, the prompt is embeddings."""
    import torch
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    return EngineCoreRequest(
        request_id=name,
        external_req_id=name,
        prompt_token_ids=None if prompt_ids is None else list(prompt_ids),
        prompt_embeds=torch.zeros(3, 4) if prompt_ids is None else None,
        mm_features=None,
        sampling_params=SamplingParams(max_tokens=None, **settings),
        pooling_params=None,
        arrival_time=0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )


def engine_output(ids, name="request", *, finish=None):
    """One step of the engine."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    return EngineCoreOutput(name, list(ids), finish_reason=finish and FinishReason[finish])


def with_logprobs(output, candidates):
    """The output, and the keywords that go with it. `candidates` has top ids for each id."""
    from vllm.v1.outputs import LogprobsLists

    if candidates is None:
        return output, {}
    rows = np.column_stack([output.new_token_ids, candidates])
    values = -np.arange(rows.size, dtype=np.float32).reshape(rows.shape)
    logprobs = LogprobsLists(rows, values, np.ones(len(rows), np.int64))
    if not hasattr(output, "new_logprobs"):  # From 0.36, a step's logprobs travel together.
        return output, {
            "packed_logprobs": logprobs._replace(cu_num_generated_tokens=[0, len(rows)])
        }
    output.new_logprobs = logprobs
    return output, {}


def output_processor(tokenizer, *requests):
    from vllm.v1.engine.output_processor import OutputProcessor

    old = "log_stats" in inspect.signature(OutputProcessor).parameters
    processor = OutputProcessor(tokenizer, **{"log_stats" if old else "collect_stats": False})
    for each in requests:
        processor.add_request(each, None)
    return processor
