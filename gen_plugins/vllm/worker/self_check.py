"""Proves the worker's search at start: a small tree must give the logits of vLLM's own layers.

The prompts go through the worker as vLLM's own warm-up requests do, in blocks that no request has
been given yet.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.errors import GenPluginsError
from gen_plugins.kernels.attention import choice, torch_twin
from gen_plugins.kernels.device import wait_for
from gen_plugins.runtime import budget, graphs
from gen_plugins.runtime.noise import Noise, jittered
from gen_plugins.runtime.search import has_kernel
from gen_plugins.runtime.self_check import ProbeTree, Unsupported, failure_of
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import (
    CUDAGraphMode,
    NewRequestData,
    Request,
    SamplingParams,
    SchedulerOutput,
    graph_capture,
)
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.worker import layers, ranks
from gen_plugins.vllm.worker.attention import TreeAttention
from gen_plugins.vllm.worker.device_tries import RECIPES
from gen_plugins.vllm.worker.head import WholeHead
from gen_plugins.vllm.worker.runner import Prompt, WorkerRunner
from gen_plugins.vllm.worker.searches import Searches

_REQUEST = "_gen_plugins_self_check_"
_MOST_ROWS_IN_A_GRAPH = 2048
_SHORT = 64  # The length of the prompt, if none can reach into a second block.


class SelfCheck:
    """Turns on each of the worker's paths that gives vLLM's own logits.

    Both stages come before vLLM's last measurement of its memory, and before it forbids compiling.
    `check_attention` runs before vLLM's warm-up, and `check_graphs` after its graph capture.
    """

    def __init__(self, worker: Any, searches: Searches) -> None:
        self._worker, self._searches, self._runner = worker, searches, worker.model_runner
        self._model, self._config = searches.model, self._runner.vllm_config
        self._probe = ProbeTree(self._config.model_config.get_vocab_size())
        self._failures: list[str] = []
        self._prompt: list[int] = []
        self._expected: Tensor  # [nodes, vocabulary]: the probe's logits, by vLLM's own attention.
        self._attention, self._is_finished = "", False
        # Our graphs' scratch space is held from now, for a vLLM that sizes its cache only once.
        size = self._graph_bytes() if self._wants_graphs() else 0
        self._for_graphs = budget.Reserve(size, self._runner.device)

    def check_attention(self) -> str | None:
        """Choose the attention, and try the narrow output layer. Returns why none can serve."""
        if reason := self._failure("its cache", self._check_cache):
            return reason
        if reason := self._failure("vLLM's own attention", self._run_plainly):
            return reason
        wanted, on_cuda = self._searches.settings.attention, self._runner.device.type == "cuda"
        with_triton = wanted == "triton" or (wanted == "auto" and on_cuda)
        for name in ("Triton", "torch") if with_triton else ("torch",):
            self._attention = name
            if self._passes(f"{name} attention", self._check_attention):
                self._model.can_narrow = self._passes("the narrow output layer", self._check_narrow)
                with self._searches.working():  # It compiles now, or warns and steps aside.
                    has_kernel(self._runner.device, self._model.dtype)
                return None
        return "; ".join(self._failures)

    def check_graphs(self) -> None:
        """Try vLLM's piecewise graphs, capture ours, and log what will serve. It runs only once."""
        if self._is_finished:
            return
        self._is_finished, model = True, self._model
        model.uses_piecewise_graphs = True
        if self._config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE):
            model.uses_piecewise_graphs = self._passes("vLLM's graphs", self._check_tree)
        self._for_graphs.release()
        can_capture = self._wants_graphs() and self._attention == "Triton"
        can_capture &= max(layers.splits(self._runner)) == 1  # Or each pass makes its own table.
        if can_capture and not self._passes("a graph of a whole pass", self._capture_graphs):
            model.graphs = None
        model.find_largest_graph()
        logger.info(
            "Beam searches run in the worker, with %s attention%s and room for %s tokens%s",
            self._attention,
            f", graphs of up to {model.graphs.shapes[-1].rows:,} tokens" if model.graphs else "",
            f"{self._searches.slots:,}",
            "".join(f"; {failure}" for failure in self._failures),
        )

    def _check_cache(self) -> None:
        if reason := layers.unsupported_cache(self._runner):
            raise Unsupported(reason)
        for layer in self._model.layers:
            layer.check_cache()
        if self._searches.slots < self._probe.nodes:
            raise Unsupported("search_memory or search_tokens leaves no room")

    def _run_plainly(self) -> None:
        """Get the probe's logits from vLLM's own layers, and measure their noise."""
        size = self._config.model_config.get_vocab_size()
        longest = min(self._runner.max_num_tokens, self._config.model_config.max_model_len - 1)
        longest -= self._probe.depth
        # The prompt reaches into a second block, or the tree into a second chunk, where that fits.
        lengths = [block + 3 for block in layers.block_sizes(self._runner)]
        lengths += [each.chunk - 1 for each in self._attentions() if each.chunk]
        length = max((each for each in lengths if each <= longest), default=min(longest, _SHORT))
        self._prompt = np.random.default_rng(0).integers(size // 4, size // 2, length).tolist()
        self._expected = self._plain_logits()
        with ExitStack() as undo:
            for layer in self._model.layers:
                undo.callback(setattr, layer, "_stock", layer._stock)
                layer._stock = partial(_with_jitter, layer._stock, self._model.dtype)
            noise = Noise.between(self._plain_logits(), self._expected)
        self._probe.noise = self._model.noise = noise

    def _plain_logits(self) -> Tensor:
        """Run the prompt with each leaf's tokens after it, as a request of its own."""
        prefixes = self._probe.prefixes
        hidden: dict[tuple[int, ...], Tensor] = {}
        for leaf in (tokens for tokens in prefixes if len(tokens) == self._probe.depth):
            with self._prefilled([*self._prompt, *leaf], len(leaf) + 1) as prompt:
                hidden |= {tuple(leaf[:depth]): row for depth, row in enumerate(prompt.hidden)}
        logits = WholeHead(self._runner)(torch.stack([hidden[tuple(own)] for own in prefixes]))
        self._model.logit_bytes = logits.itemsize
        return logits.float()

    def _check_attention(self) -> None:
        model = self._model
        model.attend = choice.triton_attend() if self._attention == "Triton" else torch_twin.attend
        variants = {layer.variant() for layer in self._attentions() if self._attention == "Triton"}
        if any(choice.checked(variant) is not model.attend for variant in variants):
            raise Unsupported("it differs from the torch twin")
        self._check_tree()

    def _attentions(self) -> list[TreeAttention]:
        return [layer for layer in self._model.layers if isinstance(layer, TreeAttention)]

    def _check_tree(self) -> None:
        """Run the probe in one pass, and by levels. That compiles all that a search needs."""
        with self._prefilled(self._prompt) as prompt:

            def runner_at(shift: int) -> WorkerRunner:
                runner = self._searches.runner_for([prompt])
                runner.layout = runner.layout._replace(positions=runner.layout.positions + shift)
                return runner

            self._probe.check_positions(runner_at, self._expected)
            by_level = runner_at(0)
            by_level.look_ahead = None
            self._probe.check(by_level, self._expected)

    def _check_narrow(self) -> None:
        with self._prefilled(self._prompt) as prompt:
            expected = WholeHead(self._runner)(prompt.hidden)
            self._probe.check_narrowed(self._searches.runner_for([prompt]), expected)

    def _wants_graphs(self) -> bool:
        """A graph would not see adapters change, nor our memory move during sleep.

        Only attention reads all of a tree from the device. The other kinds read it on the host.
        """
        model = self._config.model_config
        has_moving_parts = self._runner.lora_config or model.enable_sleep_mode
        return (
            graphs.are_wanted(self._runner.device)
            and not model.enforce_eager
            and not has_moving_parts
            and self._attentions() == self._model.layers
        )

    def _graph_shapes(self) -> list[Any]:
        """The shapes to capture, for trees as deep as the tries that are served at start."""
        configured, depth = wire.configured(self._config), 1
        for recipe in configured.served if configured else ():
            with suppress(GenPluginsError):
                depth = max(depth, RECIPES.get(recipe).max_length)
        return graphs.shapes_up_to(min(self._runner.max_num_tokens, _MOST_ROWS_IN_A_GRAPH), depth)

    def _graph_bytes(self) -> int:
        """A generous guess: 32 hidden states for each row of the largest graph."""
        row_bytes = self._config.model_config.get_hidden_size() * self._model.dtype.itemsize
        return 32 * row_bytes * self._graph_shapes()[-1].rows

    def _capture_graphs(self) -> None:
        """Capture all, largest first so that the others fit its memory. Then try each alone."""
        shapes, device = self._graph_shapes(), self._runner.device
        self._model.graphs = ours = graphs.Graphs(
            self._model.forward, shapes, device, self._model.noise
        )
        with graph_capture(device) if device.type == "cuda" else nullcontext():
            for shape in reversed(shapes):
                ranks.agree(shape.rows)
                ours.capture(shape)
        wait_for(device)
        with self._prefilled(self._prompt) as prompt:
            for shape in shapes:
                ours.shapes = [shape]
                self._probe.check(self._searches.runner_for([prompt]), self._expected)
        ours.shapes = shapes

    def _passes(self, name: str, check: Callable[[], None]) -> bool:
        if reason := self._failure(name, check):
            self._failures.append(reason)
        return not reason

    def _failure(self, name: str, check: Callable[[], None]) -> str | None:
        """Run a check on every rank. Returns why it failed on any, or None."""

        def together() -> None:
            with self._searches.working(), ranks.together():
                try:
                    check()
                except torch.OutOfMemoryError as error:
                    raise Unsupported(f"it ran out of memory ({error})") from None

        reason = failure_of(together)
        return reason and f"{name}: {reason}"

    @contextmanager
    def _prefilled(self, tokens: list[int], kept: int = 1) -> Iterator[Prompt]:
        """Run a prompt as vLLM's scheduler would, and keep it in the cache for the block.

        Its `hidden` has the states of the last `kept` tokens.
        """
        runner, step, first = self._runner, SchedulerOutput.make_empty(), 1
        blocks, drafts = [], self._config.num_speculative_tokens
        # A drafter writes past the prompt's end.
        room = min(len(tokens) + drafts + bool(drafts), self._config.model_config.max_model_len)
        for size in layers.block_sizes(runner):  # In reverse, so that their order matters.
            count = -(-room // size)
            blocks.append(list(reversed(range(first, first := first + count))))
        if first > runner.kv_cache_config.num_blocks:
            raise Unsupported("the cache is too small")
        if extensible := getattr(runner, "extensible_kv_cache", None):
            extensible.commit(first + 1)  # In some layouts, a block's view reaches into the next.
        # With a seed, so that no number is drawn from the generators that requests use.
        params = SamplingParams(max_tokens=1, temperature=0, seed=0)
        request = Request(_REQUEST, tokens, params, None)
        step.scheduled_new_reqs = [NewRequestData.from_request(request, tuple(blocks), tokens)]
        step.num_scheduled_tokens = {_REQUEST: len(tokens)}
        step.total_num_scheduled_tokens = len(tokens)
        step.num_common_prefix_blocks = [0] * len(blocks)
        step.num_spec_tokens_to_schedule = drafts
        if runner.kv_block_zeroer is not None:  # A hybrid's old states may read as NaN in a key.
            step.new_block_ids_to_zero = list(range(1, first))
        try:
            ranks.agree(0)
            self._execute(step)
            hidden = runner.execute_model_state.hidden_states[: len(tokens)][-kept:].clone()
            self._worker.sample_tokens(None)
            yield Prompt(_REQUEST, runner.req_states.req_id_to_index[_REQUEST], len(tokens), hidden)
        finally:
            runner.execute_model_state, step = None, SchedulerOutput.make_empty()
            step.finished_req_ids = {_REQUEST}
            self._execute(step)

    def _execute(self, step: Any) -> None:
        """vLLM reuses its pinned host buffers after two steps, trusting that those have ended.

        Its engine makes sure of that by reading their outputs. We read none, so we wait.
        """
        wait_for(self._runner.device)
        self._worker.execute_model(step)


def _with_jitter(stock: Callable[..., Any], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Call a layer's own method, and change the last bits of its output, as our kernels do."""
    result, given = stock(*args, **kwargs), inspect.signature(stock).bind(*args, **kwargs).arguments
    if (output := given.get("output", given.get("core_attn_out"))) is not None:
        output.copy_(jittered(output, dtype))
    return result
