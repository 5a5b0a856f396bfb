"""Runs whole beam searches in the worker, right after the step that ends their prompts.

No state outlives the step, so preemption, aborts and async scheduling need nothing from us. The
price is that other requests wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from gen_plugins.beam import passes
from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.kernels.device import send
from gen_plugins.kernels.scoring import Scorer, for_ranking
from gen_plugins.vllm import wire
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.worker import attention, ranks
from gen_plugins.vllm.worker.head import Head
from gen_plugins.vllm.worker.memory import RECIPES, Reserve, share_of_device
from gen_plugins.vllm.worker.tree_model import Prompt, TreeModel, Way

# By default, of the device's memory: for the nodes' keys and values, and for logits and ranking.
_NODE_SHARE, _WORKING_SHARE, _MOST_WORKING_BYTES = 0.02, 0.01, 512 << 20
_BYTES_TO_RANK_A_MOVE = 128


class _Job(NamedTuple):
    prompt: Prompt
    query: Query
    eos_token_ids: tuple[int, ...]
    nodes: int


def sample_tokens(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Once vLLM has sampled, the runner's input buffers are free."""
    searches: Searches | None = wire.SEARCHES.get(runner)
    ready = _ready(runner) if searches and searches.way else []
    output = original(runner, *args, **kwargs)
    if searches and ready:
        for request_id, result in searches.run(ready).items():
            packed = torch.frombuffer(bytearray(result.encode()), dtype=torch.uint8)
            output.prompt_token_id_logprobs_dict[request_id] = packed[None]
    return output


def _ready(runner: Any) -> list[tuple[Prompt, wire.Search]]:
    """The searches whose prompts end in this step."""
    messages, state = wire.SLOTS.get(runner.sampler), runner.execute_model_state
    if not messages or state is None:
        return []
    batch, ready = state.input_batch, []
    for row, index in enumerate(batch.idx_mapping_np.tolist()):
        if isinstance(search := messages.get(index), wire.Search):
            length = int(batch.prefill_len_np[row])
            if batch.num_computed_tokens_np[row] + batch.num_scheduled_tokens[row] == length:
                ready.append((row, index, length, search))
    if not ready:
        return []
    last = batch.query_start_loc_np[[row + 1 for row, *_ in ready]].astype(np.int64) - 1
    hidden = state.hidden_states[send(last, runner.device)]  # A copy, as graphs reuse theirs.
    return [
        (Prompt(batch.req_ids[row], index, length, own), search)
        for (row, index, length, search), own in zip(ready, hidden.split(1), strict=True)
    ]


class Searches:
    """One worker's. It takes its memory when it is made, and serves once a trial has set `way`."""

    def __init__(self, runner: Any) -> None:
        settings = wire.settings_of(runner.vllm_config)
        assert settings is not None
        self.runner, self.settings, self.head = runner, settings, Head(runner)
        self.way: Way | None = None
        self.obstacle = attention.obstacle(attention.model_obstacle, runner)
        self.slots, self._working = 0, Reserve(0, runner.device)
        if self.obstacle is None:
            room = share_of_device(runner.device, _NODE_SHARE)
            if settings.search_memory is not None:
                room = int(settings.search_memory * 2**30)
            slots = min(room // attention.slot_bytes(runner), settings.search_tokens)
            self.slots = -ranks.highest([-slots])[0]
            attention.install(runner, self.slots)
            size = min(share_of_device(runner.device, _WORKING_SHARE), _MOST_WORKING_BYTES)
            self._working = Reserve(size, runner.device)

    def retire(self) -> None:
        """Gives the memory back."""
        self.way, self._working = None, Reserve(0, self.runner.device)
        attention.uninstall(self.runner)

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.inference_mode(), self._working.lent():
            yield

    def run(self, ready: Sequence[tuple[Prompt, wire.Search]]) -> dict[str, wire.SearchResult]:
        """It raises nothing, since that would stop the engine."""
        prepared = [self._prepare(*each) for each in ready]
        results: dict[str, wire.SearchResult] = {}
        jobs = []
        declined = ranks.highest([isinstance(job, str) for job in prepared])
        for (prompt, _), job, by_any in zip(ready, prepared, declined, strict=True):
            if isinstance(job, str) or by_any:
                reason = job if isinstance(job, str) else "another rank cannot run it"
                results[prompt.request_id] = wire.SearchResult(declined=reason)
            else:
                jobs.append(job)
        with self.working():
            for wave in self._waves(jobs):
                results |= self._run_safely(wave)
        return results

    def _prepare(self, prompt: Prompt, search: wire.Search) -> _Job | str:
        """The job, or why it must run as steps."""
        try:
            recipe, limit = search.recipe, search.options.max_new_tokens
            bonuses = search.bonuses and search.bonuses.unpacked(RECIPES, recipe, limit)
            query = Query(RECIPES.get(recipe), search.options, bonuses or None)
            nodes = query.most_nodes(search.eos_token_ids)
        except Exception as error:
            return f"the worker does not have its trie: {error}"
        if nodes > self.slots:
            return f"it may run {nodes:,} tokens, and search_memory holds {self.slots:,}"
        return _Job(prompt, query, search.eos_token_ids, nodes)

    def _waves(self, jobs: list[_Job]) -> Iterator[list[_Job]]:
        """Those that fit the slots together share their passes."""
        wave: list[_Job] = []
        for job in jobs:
            if sum(each.nodes for each in wave) + job.nodes > self.slots:
                yield wave
                wave = []
            wave.append(job)
        if wave:
            yield wave

    def _run_safely(self, wave: list[_Job]) -> dict[str, wire.SearchResult]:
        """After a failure, each search runs again alone, so that only the culprit is lost."""
        try:
            with ranks.together():
                return self._run(wave)
        except Exception as error:
            logger.exception("A pass of %d beam searches failed", len(wave))
            failure = f"{type(error).__name__}: {error}"
        if len(wave) == 1:
            return {wave[0].prompt.request_id: wire.SearchResult(failed=failure)}
        return {name: result for job in wave for name, result in self._run_safely([job]).items()}

    def _run(self, wave: list[_Job]) -> dict[str, wire.SearchResult]:
        assert self.way is not None
        eos = wave[0].eos_token_ids
        search = BeamSearch([job.query for job in wave], eos)
        model = TreeModel(self.runner, self.head, self.way, [job.prompt for job in wave])
        scorer = Scorer(search)

        def engine(ran: passes.Pass) -> tuple[Vector, Ops]:
            parts = model.logits(ran, scorer.columns(ran))
            scores = torch.cat([scorer.scores(logits, part, own) for part, logits, own in parts])
            fits = len(scores) * _BYTES_TO_RANK_A_MOVE <= self._working.size
            return for_ranking(scores if fits else scores.cpu())

        # Nodes that no beam reaches may only take the slots that are spare.
        spare = (self.slots - sum(job.nodes for job in wave)) // max(
            job.query.limit(eos) for job in wave
        )
        look_ahead = passes.LookAhead.on(self.runner.device.type)
        passes.run(search, engine, look_ahead._replace(waste=min(look_ahead.waste, spare)))
        return {
            job.prompt.request_id: wire.SearchResult(failed=failure)
            if (failure := search.failure(number))
            else wire.SearchResult(search.results(number))
            for number, job in enumerate(wave)
        }
