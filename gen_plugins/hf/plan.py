"""Chooses how a call runs its model: once, and from a self-check of each fast path."""

import logging
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gen_plugins.beam.query import Query
from gen_plugins.hf.inputs.adapters import using_adapters
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.layers.kinds import has_temperature, why_layers_miss_the_tree
from gen_plugins.hf.model import dtype_of, in_eval_mode, text_config
from gen_plugins.hf.runners.base import ModelRunner, SplitRunner
from gen_plugins.hf.runners.checkpointing import why_training_misses_the_tree
from gen_plugins.hf.runners.forced import ForcedRunner
from gen_plugins.hf.runners.graphs import why_no_graphs
from gen_plugins.hf.runners.plain import PlainRunner
from gen_plugins.hf.runners.tree import TreeModelRunner, why_inputs_miss_the_tree
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime import graphs
from gen_plugins.runtime.noise import Noise, jittered
from gen_plugins.runtime.self_check import ProbeTree, Unsupported, failure_of
from gen_plugins.switches import disabled

PROMPT_TOKENS, _PADDING = 6, 9  # Of the prompt that the self-check runs.
_FAST_PATHS = "tree", "look_ahead", "padding", "narrow_head", "graphs"
_SWITCHED_OFF = "GEN_PLUGINS_DISABLE names it"

logger = logging.getLogger("gen_plugins.hf")


class RunPlan(NamedTuple):
    """For each fast path, the reason why a call does not take it, or None if it does."""

    why_no_tree: str | None
    why_no_look_ahead: str | None
    why_no_padding: str | None  # Prompts of different lengths in one batch.
    why_no_narrow_head: str | None
    why_no_graphs: str | None
    why_no_beam_cache: str | None  # Without the tree and without this, whole rows are run.
    vocab_size: int | None = None  # None if the self-check could not run.
    weight_bytes: int = 0
    noise: Noise = Noise()

    def rounding(self, model: Any) -> float:
        """As for `BeamSearch`."""
        is_quantized = hasattr(model.config, "quantization_config")
        return self.noise.rounding(dtype_of(model), is_quantized=is_quantized)

    def without(self, reason: str | None, *paths: str) -> "RunPlan":
        """If there is a `reason`, the plan without these paths. An earlier reason is kept."""
        names = [f"why_no_{path}" for path in paths if reason]
        return self._replace(**{name: getattr(self, name) or reason for name in names})  # type: ignore[arg-type]

    def runner(self, model: Any, prompts: PromptBatch, keeps: Array | None = None) -> ModelRunner:
        """The runner for a batch. `keeps` is bool [prompts]: whose searches are exact."""

        def runner_of(numbers: Array, own: PromptBatch) -> ModelRunner:
            if self.why_no_tree:
                kind = ForcedRunner if self.why_no_beam_cache else PlainRunner
                return kind(model, self.vocab_size, own)
            tree = TreeModelRunner(
                model,
                self.vocab_size,
                own,
                keeps=None if keeps is None else keeps[numbers],
                looks_ahead=not self.why_no_look_ahead,
                with_graphs=not self.why_no_graphs,
                weight_bytes=self.weight_bytes,
            )
            tree.noise = self.noise
            return tree

        groups = prompts.groups(model, may_pad=not self.why_no_padding)
        runners = [(numbers, runner_of(numbers, own)) for numbers, own in groups]
        is_one = len(runners) == 1 and not prompts.adapters
        runner = runners[0][1] if is_one else SplitRunner(runners, prompts.adapters)
        # The self-check of the narrow head has seen only the first prompt's adapter.
        runner.can_narrow = not self.why_no_narrow_head and not prompts.adapters
        return runner


def choose_plan(
    model: Any,
    plan: RunPlan,
    queries: Sequence[Query],
    positions: int,
    *,
    use_cache: bool = True,
    trains: bool = False,
    thinks: bool = False,
    sees_every_logit: bool = False,
) -> RunPlan:
    """Take out of the self-check's `plan` whatever this call rules out, and log the path.

    Args:
        positions: The most that a prompt and its answer take together.
        trains: For a score with gradients or dropout.
        sees_every_logit: For a search with logits processors, or with outputs for each step.
    """
    plan = plan.without(_SWITCHED_OFF, *filter(disabled, _FAST_PATHS))
    plan = plan.without(_why_length_matters(model, positions), "tree", "padding")
    if not use_cache:
        plan = plan.without("use_cache is False", "tree", "beam_cache")
    if trains:
        plan = plan.without(why_training_misses_the_tree(model), "tree")
        plan = plan.without("it is being trained", "beam_cache", "graphs")
    if thinks:
        plan = plan.without("a thought's depth changes with every token", "graphs")
    if sees_every_logit:
        reason = "logits processors or outputs need every logit of each step"
        plan = plan.without(reason, "look_ahead", "narrow_head")
    if any(query.options.exact for query in queries):
        plan = plan.without("an exact search returns to earlier nodes", "beam_cache")
        if why := plan.why_no_look_ahead:
            plan = plan.without(f"an exact search mixes depths, and {why}", "tree")
    if has_temperature(model) and positions >= text_config(model).floor_scale:
        plan = plan.without("its attention's temperature counts the padding", "padding")
    if plan.why_no_narrow_head and any(query.options.renormalize for query in queries):
        logger.info("The whole output layer runs, as %s", plan.why_no_narrow_head)
    _log(model, plan)
    return plan


def _why_length_matters(model: Any, positions: int) -> str | None:
    """Some rotary positions change with the longest row of a batch, once it passes a length."""
    config = text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    for own in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        kind, usual = own.get("rope_type", ""), getattr(config, "max_position_embeddings", 0)
        if kind == "longrope":
            usual = own.get("original_max_position_embeddings", usual)
        if (kind == "longrope" or "dynamic" in kind) and positions > usual:
            return f"its rotary positions depend on the length past {usual:,} tokens"
    return None


_warned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def _log(model: Any, plan: RunPlan) -> None:
    """Missing the tree is a warning, the first time for each model and reason."""
    name = type(model).__name__
    if reason := plan.why_no_tree:
        is_news = reason not in (known := _warned.setdefault(model, {_SWITCHED_OFF}))
        known.add(reason)
        cost = (
            "runs the prompt again" if plan.why_no_beam_cache else "has its own copy of the prompt"
        )
        message = "%s takes the plain path, as %s. Each beam then %s"
        logger.log(logging.WARNING if is_news else logging.INFO, message, name, reason, cost)
    elif reason := plan.why_no_look_ahead:
        logger.info("%s takes the tree path, but cannot look ahead, as %s", name, reason)
    else:
        logger.info("%s takes the tree path, and looks ahead", name)


_checked: WeakKeyDictionary[Any, dict[object, RunPlan]] = WeakKeyDictionary()


def remembered(model: Any, kind_of_inputs: object, check: Callable[[], RunPlan]) -> RunPlan:
    """Call `check` once for each state of the model, and each kind of inputs."""
    owner, head = _owner(model), model.get_output_embeddings()
    state = (
        kind_of_inputs,
        (model.config._attn_implementation, getattr(model, "_use_kernels", False)),
        (model.dtype, (device := model.device), graphs.are_wanted(device)),
        str(getattr(owner, "active_adapter", None)) if "active_adapter" in vars(owner) else None,
        head and tuple((type(part), id(part)) for part in head.modules()),
        head and tuple(weight.shape for weight in head.parameters()),
    )
    known = _checked.setdefault(owner, {})
    if (plan := known.get(state)) is None:
        with in_eval_mode(model):  # With dropout, no two runs would agree.
            plan = check()
        if plan.vocab_size is not None:
            known[state] = plan
    return plan


def self_check(model: Any, prompts: PromptBatch) -> RunPlan:
    """Run a small tree after a short prompt, in each way. The prompts are left as they were."""
    with using_adapters(prompts.adapters[:1]):
        return _self_check(model, prompts)


def _self_check(model: Any, prompts: PromptBatch) -> RunPlan:
    no_tree, no_padding = why_inputs_miss_the_tree(prompts), _why_no_padding(model, prompts)
    no_cache = _why_no_beam_cache(model, prompts)
    if prompts.has_history or prompts.copies > 1:  # Such inputs cannot be run twice.
        return RunPlan(no_tree, no_tree, no_padding, no_tree, no_tree, no_cache)
    if prompts.can_split:
        prompts = prompts.select(torch.zeros(1, dtype=torch.long)).padded_on_the_left()
    if not prompts.has_media:
        prompts = prompts.with_tokens(lambda batch: batch[:, -PROMPT_TOKENS:])
    check = _SelfCheck(model, prompts)
    if check.expected.isnan().any():
        return RunPlan(*["a self-check gave NaN"] * 6)  # type: ignore[arg-type]
    no_cache = no_cache or failure_of(check.beam_cache)
    no_tree = why_layers_miss_the_tree(model) or no_tree or failure_of(check.tree)
    no_look_ahead = no_tree or failure_of(check.look_ahead)
    fastest = TreeModelRunner if not no_tree else None if no_cache else PlainRunner
    return RunPlan(
        no_tree and (no_cache or no_tree),
        no_look_ahead,
        no_padding or failure_of(lambda: check.padding(fastest)),
        failure_of(check.narrow_head),
        no_look_ahead or why_no_graphs(model, prompts) or failure_of(check.graphs),
        no_cache,
        check.expected.shape[1],
        sum(weight.nbytes for weight in model.parameters()),
        check.noise,
    )


def _why_no_padding(model: Any, prompts: PromptBatch) -> str | None:
    if getattr(getattr(_owner(model), "active_peft_config", None), "is_prompt_learning", False):
        return "its learned prompt would stand before the padding"
    if not any("position_ids" in name for name in prompts.per_token):
        return "it takes no positions, so it may count the padding"
    return None


def _why_no_beam_cache(model: Any, prompts: PromptBatch) -> str | None:
    if prompts.cache is None:
        return "it runs without a cache"
    # A limit may bind on so few tokens that the self-check would not see it.
    low, high = getattr(text_config(model), "time_step_limit", None) or (0, inf)
    if not prompts.has_history and (low > 0 or high < inf):
        return "its cached decoding leaves out the time_step_limit"
    return None


def _owner(model: Any) -> Any:
    """The model itself, or inside `generate` the PEFT model that wraps it."""
    return getattr(model.prepare_inputs_for_generation, "__self__", model)


class _JitteredEmbeddings(TorchFunctionMode):
    """Changes the last bits of every embedding. Unlike a hook, it holds in this thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return jittered(result, self._dtype) if function is functional.embedding else result


class _SelfCheck:
    """Each method checks one path against forward passes with no cache, and raises if it fails."""

    def __init__(self, model: Any, prompts: PromptBatch) -> None:
        self._model, self._prompts, self._vocab_size = model, prompts, None
        self._probe = ProbeTree(getattr(text_config(model), "vocab_size", None) or 7)
        self.expected = self._logits(self._runner(ForcedRunner))
        self._uncached: Tensor | None = self.expected
        self._vocab_size, runner = self.expected.shape[1], self._runner(ForcedRunner)
        with _JitteredEmbeddings(dtype_of(model)):
            shaken = self._logits(runner)
        self.noise = self._probe.noise = Noise.between(shaken, self.expected)

    def beam_cache(self) -> None:
        """A broken cache is far off, and a sound one rounds otherwise than a whole pass does.

        So the tolerance is wide, and later checks compare with the cached logits.
        """
        cached, roots = self._logits(self._runner(PlainRunner)), np.s_[:: len(self._probe.prefixes)]
        if self.noise.excess(cached[roots], self.expected[roots], torch.bfloat16):
            self._uncached = None  # In a whole pass, this model's prompt sees the tokens after it.
        elif excess := self.noise.excess(cached, self.expected, torch.bfloat16):
            raise Unsupported(f"it gives other logits with a cache than without one: {excess}")
        self.expected = cached

    def tree(self) -> None:
        def runner_at(shift: int) -> TreeModelRunner:
            runner = self._runner(TreeModelRunner)
            runner.misplaced = runner.misreported_length = shift
            return runner

        self._probe.check_positions(runner_at, self.expected)

    def look_ahead(self) -> None:
        """The two runs differ only in the length that the cache reports, which must not matter."""
        honest, misled = (self._runner(TreeModelRunner, looks_ahead=True) for _ in range(2))
        misled.misreported_length = 3
        if Noise().excess(self._logits(misled), found := self._logits(honest), torch.float32):
            raise Unsupported("it takes positions from the length of its cache")
        self._probe.compare(found, self.expected, dtype_of(self._model))

    def padding(self, fastest: type[ModelRunner] | None) -> None:
        """It pads with an ordinary token, as a pad token's embedding of zeros can hide a leak."""

        def pad(batch: Tensor) -> Tensor:
            return torch.cat([batch.new_zeros(len(batch), _PADDING, *batch.shape[2:]), batch], 1)

        padded = self._prompts.with_tokens(pad)
        padded.input_ids[:, :_PADDING] = self._probe.prefixes[-1][0]
        for kind, expected in (fastest, self.expected), (ForcedRunner, self._uncached):
            if kind is not None and expected is not None:
                self._probe.check(self._runner(kind, padded), expected)

    def narrow_head(self) -> None:
        if hasattr(self._model.config, "vocabulary_map"):  # As Chameleon, which bans image tokens.
            raise Unsupported("it picks logits by their token ids")
        roots = self.expected[:: len(self._probe.prefixes)]
        self._probe.check_narrowed(self._runner(PlainRunner), roots)

    def graphs(self) -> None:
        runner = self._runner(TreeModelRunner, looks_ahead=True, with_graphs=True)
        runner.noise = self.noise
        self._probe.check(runner, self.expected)

    def _logits(self, runner: ModelRunner) -> Tensor:
        return self._probe.logits(runner, len(self._prompts))

    def _runner(self, kind: Any, prompts: PromptBatch | None = None, **options: Any) -> Any:
        fresh = (prompts or self._prompts).with_new_cache(self._model)
        return kind(self._model, self._vocab_size, fresh, **options)
