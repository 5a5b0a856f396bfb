"""What one engine's front end knows: its model, its tries, and how its beams run."""

from collections.abc import Callable, Iterator
from itertools import cycle
from math import inf
from typing import Any

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.trie.fit import as_eos_ids
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.patterns import Grammars
from gen_plugins.vllm.catalogs.recipes import Constraint, Model
from gen_plugins.vllm.catalogs.resolver import Resolver
from gen_plugins.vllm.catalogs.store import TrieStore
from gen_plugins.vllm.compat import (
    ReasoningParserManager,
    cached_tokenizer_from_config,
    has_xgrammar_unsupported_json_features,
)
from gen_plugins.vllm.compat.config import is_quantized, why_no_search, why_not_in_worker
from gen_plugins.vllm.frontend.line import FairLine
from gen_plugins.vllm.settings import Settings, check_widths
from gen_plugins.vllm.text.detokenizers import backend_of, detokenizer_for

# Whether these output tokens have closed a reasoning block.
IsClosed = Callable[[list[int]], bool]


class Reasoning:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        settings, self._tokenizer = config.structured_outputs_config, tokenizer
        self._parser_name = "" if settings.enable_in_reasoning else settings.reasoning_parser

    def open_block(
        self, prompt_ids: list[int], chat_template_kwargs: dict[str, Any] | None
    ) -> IsClosed | None:
        """If the prompt leaves a reasoning block open, a test of whether an answer closes it.

        For a chat, the parser decides. A raw prompt is open only if it opens a block itself:
        vLLM takes every raw prompt for open, and would leave its whole answer unconstrained.
        """
        if not self._parser_name:
            return None
        parser = self._parser(chat_template_kwargs)
        if parser.is_reasoning_end(prompt_ids):
            return None
        if chat_template_kwargs is None:
            text = self._tokenizer.decode(prompt_ids, skip_special_tokens=False)
            if not parser.reasoning_start_str or parser.reasoning_start_str not in text:
                return None
        return lambda tokens: parser.is_reasoning_end([*prompt_ids, *tokens])

    def end_token(self, chat_template_kwargs: dict[str, Any]) -> int | None:
        """The token that closes a reasoning block. None if it takes several, or is not known."""
        text = self._parser(chat_template_kwargs).reasoning_end_str
        tokens = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        return tokens[0] if len(tokens) == 1 else None

    def _parser(self, chat_template_kwargs: dict[str, Any] | None) -> Any:
        kind = ReasoningParserManager.get_reasoning_parser(self._parser_name)
        return kind(tokenizer=self._tokenizer, chat_template_kwargs=chat_template_kwargs or {})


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
        self.vocab_size = config.model_config.get_vocab_size()
        self.rounding = rounding_of(config.model_config.dtype, is_quantized=is_quantized(config))
        # Whether the workers can read this process's temporary files.
        self.one_machine = _is_one_machine(config.parallel_config)
        texts = tokenizer, backend_of(tokenizer), detokenizer_for(tokenizer)
        model = Model(*texts, self.eos_token_ids, self.vocab_size)
        grammars = _grammars(config)
        self.resolver = Resolver(store, model, one_machine=self.one_machine, grammars=grammars)
        store.start(model.check, settings.reload_interval)

        self.why_no_search, reason = why_no_search(config), why_not_in_worker(config)
        if reason and settings.beams == "worker":
            raise InputError(f'beams="worker" cannot be combined with {reason}')
        # A worker may still find that it cannot run searches. Each is then sent again, as steps.
        self.why_steps = reason and f"the engine has {reason}"
        if settings.beams == "steps":
            self.why_steps = 'beams is "steps"'
        parallel = config.parallel_config
        is_local = parallel.local_engines_only
        ranks = parallel.data_parallel_size_local if is_local else parallel.data_parallel_size
        self.ranks: Iterator[int] | None = cycle(range(ranks)) if ranks > 1 else None

        # A request that ends in one step takes one seat, and a thought takes two. So the engine
        # has at most one full step running and one waiting. Half of its queue stays for others.
        seats = 2 * ranks * config.scheduler_config.max_num_seqs
        queue = config.scheduler_config.max_num_queued_reqs
        self.line = FairLine(max(min(seats, (queue or 2 * seats) // 2), 1), settings.search_tokens)
        # A long prompt takes more seats, so that half of vLLM's queued tokens stay for others too.
        queued_tokens = config.scheduler_config.max_num_queued_tokens or inf
        self.seats_a_token = 2 * self.line.seats / queued_tokens

    def room_for(self, constraint: Constraint) -> int:
        """What an unset `max_tokens` means: the longest item, or for a pattern the context."""
        if constraint.matcher:
            return self.config.model_config.max_model_len
        return constraint.trie.max_length + 1

    def check_searchable(self, options: SearchOptions) -> None:
        check_widths(options)
        if self.why_no_search:
            raise InputError(
                f"beam search cannot be constrained on an engine with {self.why_no_search}"
            )

    def check_steps(self, what: str, reason: str) -> None:
        """Raise if nothing may run as steps. `reason` is why the worker cannot run `what`."""
        if self.settings.beams == "worker":
            raise InputError(
                f'this {what} cannot run in the worker, as beams="worker" asks: {reason}'
            )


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
    compact = {"any_whitespace": False, "separators": (",", ":")}
    style = compact if settings.disable_any_whitespace else {}
    takes_enums = settings.backend in ("auto", "xgrammar")
    return Grammars(style, has_xgrammar_unsupported_json_features, takes_enums)


def _is_one_machine(parallel: Any) -> bool:
    backends = parallel.distributed_executor_backend, parallel.data_parallel_backend
    has_all_ranks = parallel.data_parallel_size_local == parallel.data_parallel_size
    is_local = parallel.local_engines_only or has_all_ranks
    return is_local and parallel.nnodes == 1 and all(each in ("uni", "mp") for each in backends)
