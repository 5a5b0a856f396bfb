"""Finds which fast paths hold for a model, by checking each against the plain path once."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners.checkpointing import why_checkpoints_miss_the_tree
from gen_plugins.hf.runners.graphs import why_no_graphs
from gen_plugins.hf.runners.plain import PlainRunner
from gen_plugins.hf.runners.tree import (
    TreeModelRunner,
    why_inputs_miss_the_tree,
    why_model_misses_the_tree,
)
from gen_plugins.kernels.agreement import logits_agree
from gen_plugins.runtime import graphs
from gen_plugins.runtime.self_check import ProbeTree, Unsupported, failure_of
from gen_plugins.switches import disabled

PROMPT_TOKENS, _PADDING = 6, 9  # Of the prompt that the self-check runs.
SWITCHED_OFF = "GEN_PLUGINS_DISABLE names it"


class Capabilities(NamedTuple):
    """For each fast path, why the model lacks it, or None if it holds."""

    tree: str | None
    look_ahead: str | None
    padding: str | None  # Prompts of different lengths in one batch.
    narrow_head: str | None
    graphs: str | None
    vocab_size: int | None = None  # None if the self-check could not run.

    @staticmethod
    def none(reason: str) -> "Capabilities":
        return Capabilities(reason, reason, reason, reason, reason)

    def as_switched(self) -> "Capabilities":
        """A copy that also lacks the paths that GEN_PLUGINS_DISABLE names."""
        off = [name for name in self._fields[:-1] if disabled(name)]
        return self._replace(**dict.fromkeys(off, SWITCHED_OFF))  # type: ignore[arg-type]


_known: WeakKeyDictionary[Any, dict[object, Capabilities]] = WeakKeyDictionary()


def remembered(model: Any, inputs: object, find: Callable[[], Capabilities]) -> Capabilities:
    """Call `find` once for each state of the model, and each kind of `inputs`."""
    owner, head = _owner(model), model.get_output_embeddings()
    state = (
        inputs,
        (model.config._attn_implementation, getattr(model, "_use_kernels", False)),
        (model.dtype, (device := model.device), model.training, graphs.are_wanted(device)),
        str(getattr(owner, "active_adapter", None)) if "active_adapter" in vars(owner) else None,
        head and tuple((type(part), id(part)) for part in head.modules()),
        head and tuple(weight.shape for weight in head.parameters()),
    )
    found = _known.setdefault(owner, {})
    if (capabilities := found.get(state)) is None:
        capabilities = find()
        if capabilities.vocab_size is not None:
            found[state] = capabilities
    return capabilities.as_switched()


def self_check(model: Any, prompts: Prompts) -> Capabilities:
    """Run a small tree after a short prompt, in each way. The prompts are left as they were."""
    if prompts.has_history or prompts.copies > 1:
        reason = why_inputs_miss_the_tree(prompts) or "its inputs cannot be run twice"
        return Capabilities.none(reason)._replace(padding=_why_no_padding(model, prompts))
    if prompts.can_split:
        prompts = prompts.select(torch.zeros(1, dtype=torch.long)).padded_on_the_left()
    if not prompts.has_media:
        prompts = prompts.with_tokens(lambda batch: batch[:, -PROMPT_TOKENS:])
    check = _Checks(model, prompts.with_new_cache(model))
    if check.expected.isnan().any():
        return Capabilities.none("a self-check gave NaN")
    tree = why_model_misses_the_tree(model) or why_inputs_miss_the_tree(check.prompts)
    tree = tree or failure_of(check.tree)
    look_ahead = tree or failure_of(check.look_ahead)
    return Capabilities(
        tree,
        look_ahead,
        _why_no_padding(model, prompts) or failure_of(lambda: check.padding(as_tree=not tree)),
        failure_of(check.narrow_head),
        look_ahead or why_no_graphs(model, prompts) or failure_of(check.graphs),
        check.expected.shape[1],
    )


def why_training_misses_the_tree(model: Any) -> str | None:
    """What rules the tree out in training mode, for a model that otherwise takes it."""
    if not model.training:
        return None
    configs = model.config, model.config.get_text_config(decoder=True)
    if any(getattr(own, name, 0) for own in configs for name in ("layerdrop", "decoder_layerdrop")):
        return "it drops layers at random"
    return why_checkpoints_miss_the_tree(model)


def _why_no_padding(model: Any, prompts: Prompts) -> str | None:
    if getattr(getattr(_owner(model), "active_peft_config", None), "is_prompt_learning", False):
        return "its learned prompt would stand before the padding"
    if not any("position_ids" in name for name in prompts.per_token):
        return "it takes no positions, so it may count the padding"
    return None


def _owner(model: Any) -> Any:
    """The model itself, or inside `generate` the PEFT model that wraps it."""
    return getattr(model.prepare_inputs_for_generation, "__self__", model)


class _Checks:
    """Each method checks one fast path, and raises if it does not hold."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self._model, self.prompts, self._vocab_size = model, prompts, None
        size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or 7
        self._probe = ProbeTree(size)
        self.expected = self._probe.logits(self._plain(prompts), len(prompts))
        self._vocab_size = self.expected.shape[1]

    def tree(self) -> None:
        self._probe.check(self._tree(self.prompts), self.expected)

    def look_ahead(self) -> None:
        """The two runs differ in nothing that may matter, so they agree in any precision."""
        honest, misled = (self._tree(self.prompts, looks_ahead=True) for _ in range(2))
        misled.misreported_length = 3
        first, second = (self._probe.logits(each, len(self.prompts)) for each in (honest, misled))
        if not logits_agree(second, first, torch.float32):
            raise Unsupported("it takes positions from the length of its cache")
        self._probe.compare(first, self.expected, honest.dtype)

    def padding(self, *, as_tree: bool) -> None:
        def pad(batch: Tensor) -> Tensor:
            return torch.cat([batch.new_zeros(len(batch), _PADDING, *batch.shape[2:]), batch], 1)

        prompts = self.prompts.with_tokens(pad)
        self._probe.check(self._tree(prompts) if as_tree else self._plain(prompts), self.expected)

    def narrow_head(self) -> None:
        if hasattr(self._model.config, "vocabulary_map"):  # As Chameleon, which bans image tokens.
            raise Unsupported("it picks logits by their token ids")
        self._probe.check_narrowed(self._plain(self.prompts), self.expected)

    def graphs(self) -> None:
        runner = self._tree(self.prompts, looks_ahead=True, with_graphs=True)
        self._probe.check(runner, self.expected)

    def _plain(self, prompts: Prompts) -> PlainRunner:
        return PlainRunner(self._model, self._vocab_size, prompts.with_new_cache(self._model))

    def _tree(self, prompts: Prompts, **options: Any) -> TreeModelRunner:
        fresh = prompts.with_new_cache(self._model)
        return TreeModelRunner(self._model, self._vocab_size, fresh, **options)
