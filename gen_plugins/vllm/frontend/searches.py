"""A search on a served model: any thoughts, then the tree, in the worker or else as steps."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from gen_plugins.beam.hits import Found, Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.per_prompt import each_once, one_for_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.request import Request
from gen_plugins.beam.sampling import mixed_with_prompt, seeded
from gen_plugins.beam.thinking import Think, merged
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS
from gen_plugins.rows.packed import unpack
from gen_plugins.trie.trie import item_count, view_of
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.boosts import ServedBoost
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import requests_of_each
from gen_plugins.vllm.catalogs.resolver import FEW_IDS
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.job import Ask, Job, finished, in_worker, together
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.frontend.steps import MAX_STEPPED_BEAMS, search_as_steps

# A prompt's own `where` or long list, with a boost, takes about this much for each catalog item.
# A batch keeps so few such prompts prepared that they stay within the second number.
_BYTES_AN_ITEM, _WINDOW_BYTES = 64, 128 << 20
FEW_BEAMS = 256  # Making more hits than this takes too long for the event loop.


class PromptSearch:
    """One prompt's search. Making it checks that it can run, and `run` is its job.

    Args:
        options: They have passed `FrontEnd.check_searchable`.
    """

    def __init__(
        self,
        prompt: Rendered,
        constraint: Constraint,
        options: SearchOptions,
        boost: ServedBoost,
        think: Think | None = None,
    ) -> None:
        front_end, trie = prompt.front_end, constraint.trie
        self.prompt, self.constraint = prompt, constraint
        self._think, self._seed = think, options.seed
        if constraint.matcher is not None:
            raise InputError(NOT_FOR_BEAMS)
        before = prompt.token_ids + (think.closed([], ()) if think else [])
        if front_end.reasoning.open_block(before, prompt.chat_template_kwargs):
            raise InputError(
                "beam search cannot be constrained inside an open reasoning block. Turn thinking "
                "off, close the block in the prompt, or give a search a think that closes it"
            )
        if options.beam_widths or options.max_new_tokens:  # What no item reaches need not travel.
            options = options.changed(
                beam_widths=options.beam_widths and options.beam_widths[: trie.max_length + 1],
                max_new_tokens=min(options.max_new_tokens or 0, trie.max_length + 1) or None,
            )
        # A missing seed is drawn here, so that all ranks have the same.
        options = seeded(mixed_with_prompt(options, *prompt.identity()))
        bonuses = boost.on(trie, options.max_new_tokens)
        self.query = query = Query(trie, options, bonuses)
        self.why_empty = query.no_item_fits()
        if think is not None:
            tokens = think.longest + query.longest_answer
            prompt.check_room("a thought and the longest item", tokens, "max_tokens in think")
        elif not self.why_empty:
            prompt.check_room("the longest item", query.longest_answer, "max_new_tokens")

        self._sent, self._files = None, None
        self._nodes = query.most_nodes(front_end.eos_token_ids)
        self._why_steps = front_end.why_steps
        if self._nodes > (most := front_end.settings.search_tokens) and not self._why_steps:
            self._why_steps = f"it may run {self._nodes:,} tokens, and search_tokens is {most:,}"
        if bonuses and not self._why_steps:
            self._sent, self._files = boost.packed(
                bonuses, constraint, one_machine=front_end.one_machine
            )
            self._why_steps = None if self._sent else "its bonuses are too large to send"
        if self._why_steps:
            self._check_steps(self._why_steps)

        # Each distinct thought, with its tokens' log-probabilities if they were asked for.
        self.thoughts: dict[tuple[int, ...], list[float]] = {}
        self.found: list[Found] = []  # One for each thought, or just one without `think`.
        self.written = 0  # The `completion_tokens` of its usage.
        metrics.REQUESTS.labels(constraint.name, "beam").inc()

    def _check_steps(self, reason: str) -> None:
        """Raise if it cannot run as steps. `reason` is why the worker cannot run it."""
        self.prompt.front_end.check_steps("search", reason)
        if min(max(self.query.widths), len(self.query.trie)) > MAX_STEPPED_BEAMS:
            raise InputError(
                f"more than {MAX_STEPPED_BEAMS:,} beams must run in the worker, but {reason}"
            )

    def refuse_if_empty(self) -> None:
        if self.why_empty:
            raise InputError(f"no item of the trie fits within the limit: {self.why_empty}")

    def run(self, *, thought_logprobs: bool = False) -> Job["PromptSearch"]:
        if self.why_empty:
            return self
        if self._think is None:
            self.found = [(yield from self._after([], self.query))]
        else:
            yield from self._sample_thoughts(self._think, thought_logprobs)
            trie, options, bonuses = self.query
            self.found = yield from together(
                [
                    self._after(list(own), Query(trie, mixed_with_prompt(options, own), bonuses))
                    for own in self.thoughts
                ]
            )
        self.written += sum(int(found.lengths.sum()) for found in self.found)
        return self

    def _sample_thoughts(self, think: Think, with_logprobs: bool) -> Job[None]:
        if not think.max_tokens:
            self.thoughts[tuple(think.closed([], ()))] = []
            return
        seed, prompt = self._seed, self.prompt
        seeds = [None] * think.n if seed is None else think.seeds(seed, *prompt.identity())
        sampling = {"max_tokens": think.max_tokens, "temperature": think.temperature}
        sampling |= {"logprobs": 0} if with_logprobs else {}
        asks = [
            Ask(prompt, [], None, sampling | {"seed": own, "stop_token_ids": [think.until]})
            for own in seeds
        ]
        for completion in finished((yield asks)):
            sampled = list(completion.token_ids)
            thought = think.closed(sampled, prompt.front_end.eos_token_ids)
            # A token that was not sampled, but added to close the thought, gets no entry.
            positions = zip(completion.logprobs or (), sampled, thought, strict=False)
            logprobs = [entry[token].logprob for entry, token, kept in positions if token == kept]
            self.thoughts.setdefault(tuple(thought), logprobs)
            self.written += len(sampled)

    def _after(self, thought: list[int], query: Query) -> Job[Found]:
        if not self._why_steps:
            eos = self.prompt.front_end.eos_token_ids
            message = wire.Search(self.constraint.recipe, eos, query.options, self._sent)
            result = yield from in_worker(Ask(self.prompt, thought, message, tokens=self._nodes))
            if not result.declined:
                return Found(*unpack(result.arrays))
            self._check_steps(result.declined)
        return (yield from search_as_steps(self.prompt, thought, query))

    def hits(self) -> list[Hit]:
        each = [found.hits(self.query.trie) for found in self.found]
        if self._think is None:
            return each[0] if each else []
        return merged(list(zip(map(list, self.thoughts), each, strict=True)), self.query.options)

    def generated(self) -> list[tuple[Hit, list[int]]]:
        """Each hit after the first thought, if any, with its tokens as a model would end them."""
        if not self.found:
            return []
        tokens = self.found[0].generated(self.query, self.prompt.front_end.eos_token_ids)
        return list(zip(self.found[0].hits(self.query.trie), tokens, strict=True))


class SearchBatch:
    """The searches of one call, all on one version of a served trie.

    Making it checks the arguments. A prompt's filter and bonuses are made only as its job starts.

    Args:
        given: The arguments of `gen_plugins.vllm.search`, by name.
    """

    def __init__(self, front_end: FrontEnd, given: Mapping[str, Any], prompts: int) -> None:
        encode = partial(front_end.tokenizer.encode, add_special_tokens=False)
        self.request = request = Request.of(given, front_end.vocab_size, encode)
        front_end.check_searchable(options := request.options)
        self.served = front_end.resolver.named(given["trie"])
        self._seeds = one_for_each("seeds", request.seed, prompts)
        self._filters = filters = requests_of_each(request, prompts)
        self._filters_differ = len(set(filters)) > 1
        self._filtered = lru_cache(2)(partial(front_end.resolver.filtered, self.served))
        boosts = [("boost", own) for own in one_for_each("boosts", request.boost, prompts)]
        self._boosts = dict(enumerate(each_once(self._checked_boost, boosts)))

        large = {(own.where, own.listed_ids > FEW_IDS and id(own)) for own in filters}
        is_light = request.boost is None and large <= {("", False)}
        # Whether its jobs may advance on the event loop, and how many may be alive at a time.
        thoughts = request.think.n if request.think else 1
        self.is_quick = is_light and not options.exact and options.num_beams * thoughts <= FEW_BEAMS
        self.window = prompts
        boosts_own_lists = request.include is not None and request.boost is not None
        if len(large) > 1 or (self._filters_differ and boosts_own_lists):
            self.window = max(_WINDOW_BYTES // (_BYTES_AN_ITEM * item_count(self.served.trie)), 2)
        self.tokens_each = max(options.num_beams, options.node_budget) * thoughts

    def _checked_boost(self, name: str, given: Any) -> ServedBoost:
        boost = ServedBoost(given)
        if self.request.strict:
            view_of(self.served.trie).check_known(boost.ids, name)
        return boost

    def search(self, number: int, prompt: Rendered) -> PromptSearch:
        """Prepare a prompt's search. Call it once for each, and from one thread at a time."""
        try:
            constraint = self._filtered(self._filters[number])
        except (InputError, InputTypeError) as error:
            if not self._filters_differ:
                raise
            raise type(error)(f"prompt {number}: {error}") from None
        options = self.request.options.with_seed(self._seeds[number])
        # The batch lets go of the boost, which holds the arrays that it has made.
        boost = self._boosts.pop(number)
        return PromptSearch(prompt, constraint, options, boost, self.request.think)
