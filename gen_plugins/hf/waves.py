"""Runs the prompts of `search` or `score` in waves: batches of like lengths, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from gen_plugins.beam.options import check_count
from gen_plugins.beam.query import Query
from gen_plugins.beam.thinking import Think
from gen_plugins.hf.inputs.generate import in_generate
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.layers.kinds import is_latent, layer_kinds
from gen_plugins.hf.model import check_lengths, text_config
from gen_plugins.hf.plan import PROMPT_TOKENS, RunPlan, choose_plan, remembered, self_check
from gen_plugins.progress import progress_bar
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime import budget

Result = TypeVar("Result")

_MOST_PROMPTS = 8192  # In a wave, unless `batch_size` says otherwise.
_PADDING_SHARE = 0.1  # Of a wave's tokens.
# So much padding costs less than the fixed cost of another wave, whatever its share.
_FREE_PADDING_ON_CPU, _FREE_PADDING_ON_DEVICE = 128, 4096
# On a CPU, a wave ends once it has this many tokens of prompts and this many beams. That is enough
# to spread the fixed cost of each call, and a larger wave would only fall out of the caches.
_ENOUGH_TOKENS, _ENOUGH_BEAMS = 4096, 1024

_WITHOUT_KEYS = ("conv", "linear_attention", "moe", "mlp")
_STATE_SIZES = "linear_key_head_dim ssm_state_size mamba_d_state state_size"


class Waves:
    """Checks that the prompts fit the model, and chooses the plan that all waves then follow."""

    def __init__(
        self,
        inputs: ModelInputs,
        queries: list[Query],
        batch_size: int | None,
        *,
        think: Think | None = None,
        trains: bool = False,
    ) -> None:
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self._inputs, self._batch_size, model = inputs, batch_size, inputs.model
        self._thoughts, thought = (think.n, think.longest) if think else (1, 0)
        self._lengths = inputs.lengths + thought
        self._answers = np.array([query.longest_answer for query in queries])
        self._beams = np.array([min(max(q.widths), len(q.trie)) for q in queries])
        # An exact search keeps every node that it runs, which takes the memory of this many beams.
        self._kept = np.maximum(self._beams, queries[0].options.node_budget // self._answers)
        if inputs.has_tokens:
            check_lengths(model, inputs.lengths, self._answers + thought)

        def check() -> RunPlan:
            numbers = np.arange(1 if inputs.can_split else len(inputs))
            return in_generate(model, inputs.batch(numbers, last_tokens=PROMPT_TOKENS), self_check)

        self.plan = choose_plan(
            model,
            remembered(model, inputs.kind, check),
            queries,
            int(self._lengths.max() + self._answers.max()),
            use_cache=inputs.use_cache,
            trains=trains,
            thinks=think is not None,
        )
        shares_prompts = not self.plan.why_no_tree
        self.footprint = Footprint(model, self.plan.vocab_size, shares_prompts=shares_prompts)

    def run(
        self,
        work: Callable[[Any, PromptBatch, list[int]], Result],
        title: str | None,
        *,
        gradients: bool = False,
    ) -> Iterator[tuple[list[int], Result]]:
        """For each wave, yield its prompts' numbers, and `work(model, prompts, numbers)`."""
        inputs, count, done = self._inputs, len(self._inputs), 0
        with progress_bar(shown=bool(title)) as report:
            for wave in self._waves():
                report(f"{title}: {done:,} of {count:,} prompts", done / count)
                batch, numbers, done = inputs.batch(wave), wave.tolist(), done + len(wave)
                yield numbers, in_generate(inputs.model, batch, work, numbers, gradients=gradients)

    def _waves(self) -> Iterator[Array]:
        """The longest prompts go first, so that a lack of memory shows early."""
        if not self._inputs.can_split:
            yield np.arange(len(self._inputs))
            return
        left = np.argsort(-self._lengths, kind="stable")
        room = budget.wave_bytes(self._inputs.model.device)
        while len(left):
            count = self._how_many(left[: self._batch_size or _MOST_PROMPTS], room)
            yield left[:count]
            left = left[count:]

    def _how_many(self, numbers: Array, room: int) -> int:
        """How many of these prompts, from the first, make the next wave."""
        model, lengths = self._inputs.model, self._lengths[numbers]
        beams, answers = self._beams[numbers], self._answers[numbers]
        is_cpu = model.device.type == "cpu"
        padding, most_padding = np.cumsum(lengths[0] - lengths), 0
        may_pad = not self.plan.why_no_padding
        if model.config.is_encoder_decoder:  # An encoder of text takes padding in any case.
            may_pad = model.main_input_name == "input_ids"
        if may_pad:
            tokens = np.cumsum(lengths + beams * (answers - 1))
            free = _FREE_PADDING_ON_CPU if is_cpu else _FREE_PADDING_ON_DEVICE
            most_padding = np.maximum(_PADDING_SHARE * tokens, free)
        fits = padding <= most_padding
        if not self._batch_size:
            sizes = self._thoughts * self.footprint.of(lengths[0], self._kept[numbers], answers)
            fits &= sizes.cumsum() <= room
            if is_cpu:
                fits &= (lengths.cumsum() <= _ENOUGH_TOKENS) | (beams.cumsum() <= _ENOUGH_BEAMS)
        return len(fits) if fits.all() else max(int(fits.argmin()), 1)


class Footprint:
    """A rough count of the bytes that a prompt adds to a wave."""

    def __init__(self, model: Any, vocab_size: int | None, *, shares_prompts: bool) -> None:
        config, size = text_config(model), model.dtype.itemsize

        def read(names: str, default: int) -> int:
            values = (getattr(config, name, None) for name in names.split())
            return next((v for v in values if isinstance(v, int) and v > 0), default)

        hidden, heads = read("hidden_size", 1024), read("num_attention_heads", 16)
        kinds = layer_kinds(model) or [""] * read("num_hidden_layers", 24)
        cached = 2 * read("num_key_value_heads", heads) * read("head_dim", hidden // heads)
        self._working = (3 * read("intermediate_size", 4 * hidden) + 8 * hidden) * size
        if is_latent(model):  # A layer expands the latents for as long as it runs.
            cached = read("kv_lora_rank", 0) + read("qk_rope_head_dim", 0)
            self._working += 4 * heads * read("v_head_dim", 128) * size
        self._cached = cached * sum(kind not in _WITHOUT_KEYS for kind in kinds) * size
        # A recurrence is in float32. Its values, over all heads, are about twice the hidden size.
        values = read("linear_num_value_heads", 0) * read("linear_value_head_dim", 0) or 2 * hidden
        recurrences = kinds.count("linear_attention") + kinds.count("hybrid")
        inputs = (3 * values * recurrences + hidden * kinds.count("conv")) * size  # To convolve.
        self._state = 4 * values * read(_STATE_SIZES, 128) * recurrences + 4 * inputs
        self._node = self._cached + inputs + 8 * values * recurrences
        self._working += 64 * values * bool(recurrences)
        # For each pair of tokens: a mask, or where scores or biases are spelled out, those.
        is_fused = model.config._attn_implementation != "eager"
        self._pair = size if is_fused and not model.config.is_encoder_decoder else 8 * heads
        self._logits, self._shares_prompts = 8 * (vocab_size or 0), shares_prompts

    def of(self, prompt_tokens: int, beams: Array, answer_tokens: Array) -> Array:
        token = self._cached + self._working + prompt_tokens * self._pair
        prompt = prompt_tokens * token + self._state + self._logits
        return prompt + beams * self.of_a_beam(prompt_tokens, answer_tokens)

    def of_a_beam(self, prompt_tokens: int, answer_tokens: Any) -> Any:
        if self._shares_prompts:
            return answer_tokens * self._node
        cached = (prompt_tokens + answer_tokens) * self._cached
        return cached + self._state + self._working + self._logits
