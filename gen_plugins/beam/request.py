"""All that a caller asks of a search, as one object: checked once, and expanded once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gen_plugins.beam.options import SearchOptions, check_count
from gen_plugins.beam.per_prompt import each_once, one_for_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.thinking import Think
from gen_plugins.trie.bonuses import Booster
from gen_plugins.trie.trie import Trie


@dataclass(frozen=True)
class Request:
    """The options, rules and thoughts of a search over a batch of prompts.

    The seed and each rule are one value for all prompts, or a list with one for each.
    """

    options: SearchOptions
    think: Think | None = None
    seed: int | list[int | None] | None = None
    boost: Any = None
    # A server applies these to its own trie. Other callers bring a filtered one.
    include: Any = None
    exclude: Any = None
    where: Any = None
    strict: bool = False

    @staticmethod
    def of(
        arguments: Mapping[str, Any],
        vocab_size: int = 0,
        encode: Callable[[str], list[int]] | None = None,
    ) -> "Request":
        """Pick the request out of a public function's arguments, by their names, and check it.

        Args:
            vocab_size, encode: The model's, for the tokens that `think` names.
        """
        names = arguments.keys() - {"seed"} & SearchOptions.__dataclass_fields__.keys()
        rules = arguments.keys() & {"boost", "include", "exclude", "where", "strict"}
        return Request(
            SearchOptions(**{name: arguments[name] for name in names}),
            Think.of(arguments.get("think"), vocab_size, encode),
            _checked_seeds(arguments.get("seed")),
            **{name: arguments[name] for name in rules},
        )

    def queries(
        self, tries: Sequence[Trie], boosters: Sequence[Booster] | None = None
    ) -> list[Query]:
        """A query for each prompt, given its trie. Prompts with the same boost share the work.

        Args:
            boosters: Each prompt's `boost`, for a caller that has already checked them.
        """
        count, options = len(tries), self.options
        if boosters is None:
            boosts = [("boost", own) for own in one_for_each("boosts", self.boost, count)]
            boosters = each_once(lambda _, boost: Booster(boost), boosts)
        return [
            Query(trie, options.with_seed(seed), booster.on(trie, options.max_new_tokens))
            for trie, seed, booster in zip(
                tries, one_for_each("seeds", self.seed, count), boosters, strict=True
            )
        ]


def _checked_seeds(given: Any) -> Any:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, list | tuple | range):
        return [_checked_seed(seed) for seed in given]
    return _checked_seed(given)


def _checked_seed(seed: Any) -> int | None:
    if seed is not None:
        check_count("seed", seed, -(2**63), 2**64 - 1)
    return seed and int(seed)
