"""Finds which fast paths hold for a model, by trying each against the plain path once."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.passes import Pass
from gen_plugins.beam.trial import TrialTree
from gen_plugins.hf.checkpointing import checkpointing_obstacle
from gen_plugins.hf.narrow_head import NarrowHead
from gen_plugins.hf.plain_path import PlainPath
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.tree_attention import NotATree
from gen_plugins.hf.tree_path import TreePath, input_obstacle, model_obstacle
from gen_plugins.kernels.agreement import logits_agree
from gen_plugins.switches import disabled

PROMPT_TOKENS, _PADDING = 6, 9
_DIFFERS = "a trial gave other logits than the plain path"


class Abilities(NamedTuple):
    """For each fast path, None if it holds, and otherwise the reason."""

    tree: str | None
    look_ahead: str | None
    padding: str | None  # Prompts of different lengths in one batch.
    narrow_head: str | None
    vocab_size: int | None = None

    @staticmethod
    def none(reason: str) -> "Abilities":
        return Abilities(reason, reason, reason, reason)

    def as_switched(self) -> "Abilities":
        """Without those that GEN_PLUGINS_DISABLE names."""
        off = [name for name in self._fields[:4] if disabled(name)]
        return self._replace(**dict.fromkeys(off, "GEN_PLUGINS_DISABLE names it"))  # type: ignore[arg-type]


_known: WeakKeyDictionary[Any, dict[object, Abilities]] = WeakKeyDictionary()


def remembered(model: Any, inputs: object, find: Callable[[], Abilities]) -> Abilities:
    """Calls `find` once for each state of the model, and each kind of `inputs`."""
    owner, head = _owner(model), model.get_output_embeddings()
    state = (
        inputs,
        model.config._attn_implementation,
        (model.dtype, model.device, model.training),
        str(getattr(owner, "active_adapter", None)) if "active_adapter" in vars(owner) else None,
        head and tuple((type(part), id(part)) for part in head.modules()),
        head and tuple(weight.shape for weight in head.parameters()),
    )
    found = _known.setdefault(owner, {})
    if (abilities := found.get(state)) is None:
        abilities = find()
        if abilities.vocab_size is not None:
            found[state] = abilities
    return abilities.as_switched()


def try_out(model: Any, prompts: Prompts) -> Abilities:
    """Runs a small tree after a short prompt, in each way. The prompts are left as they were."""
    if prompts.has_history or prompts.copies > 1:
        untried = Abilities.none(input_obstacle(prompts) or "its inputs cannot be run twice")
        return untried._replace(padding=_padding_obstacle(model, prompts))
    if prompts.can_split:
        prompts = prompts.select(torch.zeros(1, dtype=torch.long)).padded_on_the_left()
    if not prompts.has_media:
        prompts = prompts.with_tokens(lambda batch: batch[:, -PROMPT_TOKENS:])
    trial = _Trial(model, prompts.with_new_cache(model))
    if trial.expected.isnan().any():
        return Abilities.none("a trial gave NaN")
    tree = model_obstacle(model) or input_obstacle(trial.prompts) or _reason(trial.tree)
    return Abilities(
        tree,
        tree or _reason(trial.look_ahead),
        _padding_obstacle(model, prompts) or _reason(lambda: trial.padding(as_tree=tree is None)),
        _reason(trial.narrow_head),
        trial.expected.shape[1],
    )


def training_obstacle(model: Any) -> str | None:
    """What rules the tree out in training mode, for a model that otherwise takes it."""
    if not model.training:
        return None
    configs = model.config, model.config.get_text_config(decoder=True)
    if any(getattr(own, name, 0) for own in configs for name in ("layerdrop", "decoder_layerdrop")):
        return "it drops layers at random"
    return checkpointing_obstacle(model)


def _padding_obstacle(model: Any, prompts: Prompts) -> str | None:
    if getattr(getattr(_owner(model), "active_peft_config", None), "is_prompt_learning", False):
        return "its learned prompt would stand before the padding"
    if not any("position_ids" in name for name in prompts.per_token):
        return "it takes no positions, so it may count the padding"
    return None


def _owner(model: Any) -> Any:
    """The model itself, or inside `generate` the PEFT model that wraps it."""
    return getattr(model.prepare_inputs_for_generation, "__self__", model)


def _reason(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except NotATree as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model that does not fit a fast path can raise anything.
        return f"a trial failed with {type(error).__name__}: {error}"


class _Trial:
    def __init__(self, model: Any, prompts: Prompts) -> None:
        self._model, self.prompts = model, prompts
        size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or 7
        self._tree = TrialTree(size)
        self.expected = self._run(PlainPath(self._fresh(prompts)))

    def tree(self) -> str | None:
        return self._compare(self._run(self._tree_path(self.prompts)), self.expected)

    def look_ahead(self) -> str | None:
        """The second run differs in nothing that may matter, so it is exact in any precision."""
        honest, misled = self._tree_path(self.prompts), self._tree_path(self.prompts)
        misled.misreported_length = 3
        first, second = (self._run(path, ahead=True) for path in (honest, misled))
        if self._compare(second, first, torch.float32):
            return "it takes positions from the length of its cache"
        return self._compare(first, self.expected)

    def padding(self, *, as_tree: bool) -> str | None:
        def pad(batch: Tensor) -> Tensor:
            return torch.cat([batch.new_zeros(len(batch), _PADDING, *batch.shape[2:]), batch], 1)

        prompts = self.prompts.with_tokens(pad)
        path = self._tree_path(prompts) if as_tree else PlainPath(self._fresh(prompts))
        return self._compare(self._run(path), self.expected)

    def narrow_head(self) -> str | None:
        if hasattr(self._model.config, "vocabulary_map"):  # As Chameleon, which bans image tokens.
            return "it picks logits by their token ids"
        size = self.expected.shape[1]
        columns = np.arange(1, size, max(size // 500, 2))
        view = NarrowHead(self._model, size).view(columns)
        logits, _ = self._fresh(self.prompts).prefill(view)
        expected = self.expected[: len(logits), torch.from_numpy(columns).to(logits.device)]
        return self._compare(logits.float(), expected)

    def _fresh(self, prompts: Prompts) -> Prompts:
        return prompts.with_new_cache(self._model)

    def _tree_path(self, prompts: Prompts) -> TreePath:
        return TreePath(self._fresh(prompts), most_rows=1024)

    def _run(self, path: PlainPath | TreePath, *, ahead: bool = False) -> Tensor:
        """float32 [nodes, vocabulary]: the logits at every inner node, level by level."""

        def logits(ran: Pass) -> list[Tensor]:
            return [table.float() for _, table in path.logits(self._model, ran)]

        return torch.cat(self._tree.run(logits, len(self.prompts), ahead=ahead))

    def _compare(self, found: Tensor, expected: Tensor, dtype: Any = None) -> str | None:
        device = self._model.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            dtype = dtype or torch.get_autocast_dtype(device)
        return None if logits_agree(found, expected, dtype or self._model.dtype) else _DIFFERS
