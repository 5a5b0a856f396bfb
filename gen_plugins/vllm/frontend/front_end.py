"""What one engine's front end knows: its model, its tries, and how its beams run."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.errors import InputError
from gen_plugins.trie.fit import as_eos_ids
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.patterns import Grammars
from gen_plugins.vllm.catalogs.resolver import Model, Resolver
from gen_plugins.vllm.catalogs.store import TrieStore
from gen_plugins.vllm.compat import (
    cached_tokenizer_from_config,
    has_xgrammar_unsupported_json_features,
)
from gen_plugins.vllm.compat.config import why_no_search, why_not_in_worker
from gen_plugins.vllm.frontend.line import Line
from gen_plugins.vllm.frontend.reasoning import Reasoning
from gen_plugins.vllm.frontend.served_search import Engine
from gen_plugins.vllm.settings import Settings
from gen_plugins.vllm.text.detokenizers import backend_of, detokenizer_for


class FrontEnd:
    def __init__(self, config: Any, settings: Settings, store: TrieStore) -> None:
        self.config, self.settings, self.store = config, settings, store
        self.tokenizer = tokenizer = cached_tokenizer_from_config(model_config=config.model_config)
        if tokenizer is None:
            raise InputError("the trie backend needs the tokenizer: drop skip_tokenizer_init")
        self.generation_config = config.model_config.try_get_generation_config()
        given = self.generation_config.get("eos_token_id"), tokenizer.eos_token_id
        self.eos_token_ids = as_eos_ids(
            [token for ids in given if ids not in (None, []) for token in as_eos_ids(ids)]
        )
        self.reasoning = Reasoning(config, tokenizer)
        model = Model(
            tokenizer,
            backend_of(tokenizer),
            detokenizer_for(tokenizer),
            self.eos_token_ids,
            config.model_config.get_vocab_size(),
        )
        self.resolver = Resolver(
            store,
            model,
            one_machine=(one_machine := _is_one_machine(config.parallel_config)),
            grammars=_grammars(config),
        )
        store.start(model.check, settings.reload_interval)

        self.why_no_search, reason = why_no_search(config), why_not_in_worker(config)
        if reason and settings.beams == "worker":
            raise InputError(f'beams="worker" cannot be combined with {reason}')
        # A worker may still find that it cannot run searches. Each is then sent again, as steps.
        why_steps = (
            'beams is "steps"'
            if settings.beams == "steps"
            else reason and f"the engine has {reason}"
        )
        self.engine = Engine(
            self.eos_token_ids,
            model.vocab_size,
            rounding_of(config.model_config.dtype),
            why_steps,
            settings.beams == "worker",
            settings.search_tokens,
            config.scheduler_config.max_num_queued_reqs,
            one_machine,
        )
        self.line = Line(settings.search_tokens)
        parallel = config.parallel_config
        is_local = parallel.local_engines_only
        ranks = parallel.data_parallel_size_local if is_local else parallel.data_parallel_size
        self.ranks: Iterator[int] | None = cycle(range(ranks)) if ranks > 1 else None


FRONT_END = wire.AddedAttribute[FrontEnd]("front_end")  # On an `InputProcessor`.


def front_end_of(engine: Any) -> FrontEnd | None:
    """The front end of an `LLMEngine` or an `AsyncLLM`, or None if that has no tries."""
    return FRONT_END.get(getattr(engine, "input_processor", None))


def required_front_end(engine: Any) -> FrontEnd:
    """`front_end_of`, for a caller in Python who needs one."""
    if (front_end := front_end_of(engine)) is None:
        raise InputError(
            'this engine has no tries. Give it additional_config={"gen_plugins": {"tries": '
            '{"default": "catalog.trie"}}}, and leave the gen_plugins_trie plugin on'
        )
    return front_end


def _grammars(config: Any) -> Grammars:
    settings = config.structured_outputs_config
    style = (
        {"any_whitespace": False, "separators": (",", ":")}
        if settings.disable_any_whitespace
        else {}
    )
    return Grammars(
        style, has_xgrammar_unsupported_json_features, settings.backend in ("auto", "xgrammar")
    )


def _is_one_machine(parallel: Any) -> bool:
    backends = parallel.distributed_executor_backend, parallel.data_parallel_backend
    is_local = (
        parallel.local_engines_only
        or parallel.data_parallel_size_local == parallel.data_parallel_size
    )
    return is_local and parallel.nnodes == 1 and all(each in ("uni", "mp") for each in backends)
