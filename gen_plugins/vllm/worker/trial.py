"""Proves the search at start: a small tree must give the logits of vLLM's own attention.

The prompts go through the worker as vLLM's own warm-up requests do, in blocks that no request has
been given yet.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request

from gen_plugins.beam.trial import TrialTree
from gen_plugins.kernels.agreement import logits_agree
from gen_plugins.kernels.attention import choice, torch_twin
from gen_plugins.rows.arrays import Array
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.worker import attention, ranks
from gen_plugins.vllm.worker.searches import Searches
from gen_plugins.vllm.worker.tree_model import Prompt, TreeModel, Way

_REQUEST = "_gen_plugins_trial_"


class Trial:
    def __init__(self, worker: Any, searches: Searches) -> None:
        self._worker, self._searches, self._runner = worker, searches, searches.runner
        self._tree = TrialTree(searches.head.vocab_size)
        self._dtype = self._runner.vllm_config.model_config.dtype
        self._attentions: dict[str, choice.Attend] = {"torch": torch_twin.attend}
        self._failures: list[str] = []
        self._obstacle = searches.obstacle or attention.obstacle(
            attention.cache_obstacle, self._runner
        )
        if not self._obstacle and searches.slots < self._tree.nodes:
            self._obstacle = "search_memory or search_tokens leaves no room"

    def compile(self) -> None:
        """Compiles just the kernel that will run: for these layers, with their real strides."""
        wanted = self._searches.settings.attention
        is_wanted = wanted == "triton" or (wanted == "auto" and self._runner.device.type == "cuda")
        if self._obstacle or not is_wanted:
            return

        def compile_for_each_layer() -> bool:
            attend = choice.triton_attend()
            hidden = torch.zeros(
                1, self._hidden_size, dtype=self._dtype, device=self._runner.device
            )
            if any(choice.checked(each) is not attend for each in attention.variants(self._runner)):
                raise RuntimeError("it differs from the torch twin")
            self._logits(Way(attend, False), Prompt(_REQUEST, 0, 0, hidden))  # With no prompt.
            self._attentions = {"Triton": attend} | self._attentions
            return True

        if not self._passes("Triton attention", compile_for_each_layer):
            self._attentions.pop("Triton", None)

    @property
    def _hidden_size(self) -> int:
        return self._runner.vllm_config.model_config.get_hidden_size()

    def run(self) -> str | None:
        """Makes the searches serve in the first way that passes. Or says why they do not."""
        if not self._obstacle and self._passes("its trial", self._choose):
            return None
        self._searches.retire()
        return self._obstacle or "; ".join(self._failures)

    def _choose(self) -> bool:
        config, head = self._runner.vllm_config, self._searches.head
        longest = min(self._runner.max_num_tokens, config.model_config.max_model_len - 1)
        length = min(
            max(attention.block_sizes(self._runner)) + 3, longest - self._tree.depth
        )  # Into a second block.
        prompt = (
            np.random.default_rng(0)
            .integers(head.vocab_size // 4, head.vocab_size // 2, length)
            .tolist()
        )
        rows = []
        for tokens in self._tree.prefixes:
            with self._prefilled([*prompt, *tokens]) as own:
                rows.append(own.hidden)
        expected = head.whole(torch.cat(rows))
        has_graphs = config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE)
        with self._prefilled(prompt) as own:
            for name, attend in self._attentions.items():
                for with_graphs in (True, False) if has_graphs else (True,):
                    way, how = Way(attend, with_graphs), "" if with_graphs else " without graphs"

                    def agrees(way: Way = way) -> bool:
                        return logits_agree(self._logits(way, own), expected, self._dtype)

                    if self._passes(f"{name} attention{how}", agrees):
                        self._serve(way, f"{name} attention{how}", own.hidden, expected[:1])
                        return True
        return False

    def _serve(self, way: Way, name: str, hidden: Tensor, expected: Tensor) -> None:
        head = self._searches.head
        columns: Array = np.arange(1, head.vocab_size, max(head.vocab_size // 500, 2))

        def narrows() -> bool:
            narrow = head.narrow(columns)
            ranks.agree(0)
            return logits_agree(narrow(hidden), expected[:, columns.tolist()], self._dtype)

        self._searches.way = way
        logger.info(
            "Beam searches run in the worker, with %s and room for %s tokens%s",
            name,
            f"{self._searches.slots:,}",
            "".join(f"; {failure}" for failure in self._failures),
        )
        head.can_narrow = self._passes("the narrow output layer", narrows)
        if not head.can_narrow:
            logger.info("renormalize runs the whole output layer, as %s", self._failures[-1])

    def _passes(self, name: str, check: Callable[[], bool]) -> bool:
        """On every rank."""
        try:
            with self._searches.working(), ranks.together():
                failure = None if check() else f"{name} gave other logits than vLLM's own"
        except Exception as error:  # An unknown set-up can raise anything.
            failure = f"{name} failed with {type(error).__name__}: {error}"
        if ranks.highest([failure is not None])[0]:
            self._failures.append(failure or f"{name} failed on another rank")
            return False
        return True

    def _logits(self, way: Way, prompt: Prompt) -> Tensor:
        model = TreeModel(self._runner, self._searches.head, way, [prompt])
        return torch.cat(self._tree.run(lambda ran: [row for _, row, _ in model.logits(ran, None)]))

    @contextmanager
    def _prefilled(self, tokens: list[int]) -> Iterator[Prompt]:
        runner, step, first = self._runner, SchedulerOutput.make_empty(), 1
        blocks = []
        for size in attention.block_sizes(runner):
            count = -(-len(tokens) // size)
            blocks.append(list(reversed(range(first, first := first + count))))
        if first > runner.kv_cache_config.num_blocks:
            raise RuntimeError("the cache is too small")
        if extensible := getattr(runner, "extensible_kv_cache", None):
            extensible.commit(first)
        # With a seed, so that no number is drawn from the generators that requests use.
        request = Request(
            _REQUEST, tokens, SamplingParams(max_tokens=1, temperature=0, seed=0), None
        )
        step.scheduled_new_reqs = [NewRequestData.from_request(request, tuple(blocks), tokens)]
        step.num_scheduled_tokens, step.total_num_scheduled_tokens = (
            {_REQUEST: len(tokens)},
            len(tokens),
        )
        step.num_common_prefix_blocks = [0] * len(blocks)
        try:
            ranks.agree(0)
            self._worker.execute_model(step)
            hidden = runner.execute_model_state.hidden_states[len(tokens) - 1][None].clone()
            self._worker.sample_tokens(None)
            yield Prompt(_REQUEST, runner.req_states.req_id_to_index[_REQUEST], len(tokens), hidden)
        finally:
            runner.execute_model_state, step = None, SchedulerOutput.make_empty()
            step.finished_req_ids = {_REQUEST}
            self._worker.execute_model(step)
