"""One prompt's search on a served model: whole in the worker if it can be, and else as steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gen_plugins.beam.hits import Found, Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.errors import InputError, parse_json
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS
from gen_plugins.vllm.catalogs.boosts import Boost, checked_boosts
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.frontend.steps import Steps
from gen_plugins.vllm.settings import check_widths

MAX_STEPPED_BEAMS = 1024  # As steps, every beam is a request.


class Engine(NamedTuple):
    """What a search must know of the engine that runs it."""

    eos_token_ids: tuple[int, ...]
    vocab_size: int
    rounding: float  # As for `BeamSearch`.
    why_steps: str | None  # None if its workers are expected to run searches.
    refuses_steps: bool
    search_tokens: int  # The most that one search may run in the worker.
    most_requests: int | None  # The most that it will queue.
    one_machine: bool  # Whether its workers can read this process's temporary files.

    def check_steps(self, what: str, reason: str) -> None:
        """Raise if nothing may run as steps. `reason` is why the worker cannot run `what`."""
        if self.refuses_steps:
            raise InputError(
                f'this {what} cannot run in the worker, as beams="worker" asks: {reason}'
            )


class ServedSearch:
    """Its owner sends requests and hands back their answers, until it is `done`.

    While `steps` is None, there is one request, which carries the whole query. Once a worker has
    declined that, or from the start, there is one for each of `steps.questions()`.
    """

    def __init__(
        self,
        engine: Engine,
        constraint: Constraint,
        options: SearchOptions,
        boost: Boost | None = None,
    ) -> None:
        check_widths(options)
        if constraint.matcher is not None:
            raise InputError(NOT_FOR_BEAMS)
        self.engine, self.constraint, self._boost = engine, constraint, boost
        bonuses = boost.on(constraint.trie, options.max_new_tokens) if boost else None
        self.packed = None
        if boost and bonuses:
            self.packed = boost.packed(bonuses, constraint, one_machine=engine.one_machine)
        self.query = Query(constraint.trie, options, bonuses)
        self.found: Found | None = None
        self.steps: Steps | None = None
        self.done = self.query.no_item_fits() is not None
        # The most tokens that the worker runs for it at one go. As steps, it holds no one up.
        self.cost = self.query.most_nodes(engine.eos_token_ids)
        if engine.why_steps:
            self.take_steps(engine.why_steps)
        elif self.cost > engine.search_tokens:
            self.take_steps(
                f"it may run {self.cost:,} tokens, and search_tokens is {engine.search_tokens:,}"
            )
        elif bonuses and not self.packed:
            self.take_steps("its bonuses are too large to send")

    def take_steps(self, reason: str) -> None:
        """Go on as steps, or raise if that is ruled out. `reason` is why the worker cannot."""
        engine, (trie, options, _) = self.engine, self.query
        width = min(max(options.widths), len(trie))
        engine.check_steps("search", reason)
        if width > MAX_STEPPED_BEAMS:
            raise InputError(
                f"more than {MAX_STEPPED_BEAMS:,} beams must run in the worker, but {reason}"
            )
        width = max(width, min(options.node_budget, len(trie)))
        if engine.most_requests is not None and width > engine.most_requests:
            raise InputError(
                f"{width:,} beams would be as many requests, and --max-num-queued-reqs is "
                f"{engine.most_requests:,}"
            )
        self.start_steps()

    def start_steps(self) -> None:
        engine = self.engine
        self.steps = Steps(self.query, engine.eos_token_ids, engine.vocab_size, engine.rounding)
        self.cost = 0

    def results(self) -> list[Found]:
        return [] if self.found is None else [self.found]

    def hits(self) -> list[Hit]:
        return [] if self.found is None else self.found.hits(self.query.trie)


# Search options may also come among a request's extra arguments. These have other names there.
_RENAMED = {
    "num_beams": "the request's own beam width",
    "include": "trie_include",
    "exclude": "trie_exclude",
    "where": "trie_where",
    "strict": "the search route",
    "think": "the search route",
}
SEARCH_ARGUMENTS = (*SearchOptions.__dataclass_fields__, "boost", *list(_RENAMED)[1:])


def search_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """The search options among a request's extra arguments."""
    return {key: value for key, value in (arguments or {}).items() if key in SEARCH_ARGUMENTS}


def with_arguments(options: SearchOptions, given: Mapping[str, Any]) -> SearchOptions:
    """`options` as `search_arguments` change them."""
    for name in given.keys() & _RENAMED.keys():
        raise InputError(f"{name} cannot be an extra argument: use {_RENAMED[name]}")
    return replace(options, **{key: given[key] for key in given if key != "boost"})


def boost_among(given: Mapping[str, Any], constraint: Constraint, engine: Engine) -> Boost:
    """The boost of `search_arguments`, already worked out for a search with no tight limit."""
    boost = given.get("boost")
    if isinstance(boost, str) and boost.startswith("{"):  # Extra arguments cannot be nested.
        boost = parse_json(boost, "boost")
    (checked,) = checked_boosts(boost, [constraint], strict=False)
    if bonuses := checked.on(constraint.trie, None):
        checked.packed(bonuses, constraint, one_machine=engine.one_machine)
    return checked
