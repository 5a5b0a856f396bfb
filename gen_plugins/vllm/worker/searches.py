"""Runs whole searches and scores in the worker, right after the step that ends their prompts.

No state outlives the step, so preemption, aborts and async scheduling need nothing from us. The
price is that other requests wait.

vLLM sizes its cache to fill the device, and leaves free only what it measured at start. So all the
memory that searches will need is taken before it measures.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import TTLCache

from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import UploadCache, fetch, send
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.packed import pack
from gen_plugins.runtime import budget
from gen_plugins.runtime.score import run_scores
from gen_plugins.runtime.search import run_search
from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.settings import Settings
from gen_plugins.vllm.wire import SEARCHES
from gen_plugins.vllm.worker import ranks
from gen_plugins.vllm.worker.device_tries import RECIPES, DeviceTries
from gen_plugins.vllm.worker.runner import Prompt, WorkerRunner
from gen_plugins.vllm.worker.sampler import MESSAGES
from gen_plugins.vllm.worker.tree_model import TreeModel

# The default shares of the device's memory: for the nodes' slots, and for logits and ranking.
_NODE_SHARE, _WORKING_SHARE, _MOST_WORKING_BYTES = 0.02, 0.01, 512 << 20
_RULES_SECONDS = 0.025  # How long a step waits for the rules of all of its searches.
_BUSY, _DECLINED = 1, 2  # What a rank says of a search that it cannot run. The highest holds.
_IDLE_SECONDS = 5  # Longer than a front end waits before it asks again.

Ruled = tuple[Trie, Bonuses | None]


class _Ready(NamedTuple):
    """A search or a score that this worker can run now."""

    prompt: Prompt
    query: Query
    eos_token_ids: tuple[int, ...]
    slots: int  # The most that it needs, without looking ahead.
    score: wire.Score | None  # None for a search.


def sample_tokens(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the end of a step. Once vLLM has sampled, the model runner's input buffers are free."""
    searches: Searches | None = SEARCHES.get(runner)
    ready = _ended_prompts(runner) if searches else []
    output = original(runner, *args, **kwargs)
    if searches and ready:
        for request_id, result in searches.run(ready).items():
            # This field reaches the front end as it is, and a search has no other use for it.
            packed = torch.frombuffer(bytearray(result.encode()), dtype=torch.uint8)
            output.prompt_token_id_logprobs_dict[request_id] = packed[None]
    return output


def _ended_prompts(runner: Any) -> list[tuple[Prompt, wire.Search]]:
    """The searches whose prompts end in this step."""
    messages, state = MESSAGES.get(runner.sampler), runner.execute_model_state
    if not messages or state is None:
        return []
    batch, ready = state.input_batch, []
    for place, row in enumerate(batch.idx_mapping_np.tolist()):
        if isinstance(search := messages.get(row), wire.Search):
            length = int(batch.prefill_len_np[place])
            left = length - batch.num_computed_tokens_np[place]
            if 0 < left <= batch.num_scheduled_tokens[place]:  # Blank drafts may follow its end.
                end = batch.query_start_loc_np[place] + left - 1
                ready.append((end, place, row, length, search))
    if not ready:
        return []
    last = np.array([end for end, *_ in ready], np.int64)
    hidden = state.hidden_states[send(last, runner.device)]  # A copy, as graphs reuse theirs.
    return [
        (Prompt(batch.req_ids[place], row, length, own), search)
        for (_, place, row, length, search), own in zip(ready, hidden.split(1), strict=True)
    ]


class PendingRules:
    """Works out each search's `where` and bonuses in threads, while the worker's steps go on.

    Searches with the same rules share one result. Only the engine's own thread may call it.
    """

    def __init__(self) -> None:
        self._started = TTLCache[object, Future[Ruled]](8192, _IDLE_SECONDS)
        self._threads = ThreadPoolExecutor(4, "trie-rules")

    def start(self, search: wire.Search) -> Future[Ruled]:
        """The search's trie and bonuses. Only a `where` or bonuses need a thread."""
        recipe, sent, limit = search.recipe, search.bonuses, search.options.max_new_tokens

        def make() -> Ruled:
            return RECIPES.get(recipe), sent and sent.received(RECIPES, recipe, limit)

        self._started.expire()  # An idle entry would keep an old version of its trie mapped.
        if not recipe.where and sent is None:
            with suppress(Exception):  # The thread then meets the error too, and passes it on.
                (future := Future[Ruled]()).set_result(make())
                return future
        key = _key(search)
        future = self._started[key] = self._started.get(key) or self._threads.submit(make)
        return future

    def forget(self, search: wire.Search) -> None:
        """Call it once a search is answered, so that only the trie's bounded cache keeps arrays."""
        self._started.pop(_key(search), None)


def _key(search: wire.Search) -> object:
    return search.recipe.key, search.bonuses, search.options.max_new_tokens


class Searches:
    """One worker's searches, and the memory for them.

    Args:
        tries: Given if moves are ranked on the device, which then needs the tries there.
    """

    def __init__(self, runner: Any, settings: Settings, tries: DeviceTries | None) -> None:
        self.model, self.settings, self._tries = TreeModel(runner), settings, tries
        device, room = runner.device, settings.search_memory
        room = budget.share_of_device(device, _NODE_SHARE) if room is None else room * 2**30
        slot_bytes = sum(each.slot_bytes for each in self.model.layers)
        slots = min(int(room) // slot_bytes, settings.search_tokens)
        size = min(budget.share_of_device(device, _WORKING_SHARE), _MOST_WORKING_BYTES)
        # Both decide how work is cut, so every rank takes those of the smallest device.
        self.slots, size = (-each for each in ranks.highest([-slots, -size]))
        self._working, self._has_slots = budget.Reserve(size, device), False
        self._uploads = UploadCache(device, size // 4)  # It comes out of the working memory.
        self._rules = PendingRules()
        self.take_memory()

    def take_memory(self) -> None:
        try:
            for layer in () if self._has_slots else self.model.layers:
                layer.resize(self.slots)
        except torch.OutOfMemoryError:
            self.release_memory()
            raise
        self._has_slots = True
        self._working.take_back(self._uploads.nbytes)

    def release_memory(self) -> None:
        """Free the slots and the reserve, for sleep or because the self-check has failed."""
        for layer in self.model.layers:
            layer.resize(0)
        self._has_slots = False
        self._working.release()
        self._uploads.clear()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Release the reserve for the block, so that logits and ranking can use its memory."""
        self._working.release()
        try:
            with torch.inference_mode():
                yield
        finally:
            self._working.take_back(self._uploads.nbytes)

    def runner_for(self, prompts: Sequence[Prompt], keeps: Any = None) -> WorkerRunner:
        runner = WorkerRunner(self.model, prompts, self._working.size, keeps)
        runner.uploads = self._uploads
        return runner

    def run(self, ready: Sequence[tuple[Prompt, wire.Search]]) -> dict[str, wire.SearchResult]:
        """The result of each, by request id. It raises nothing, as that would stop the engine."""
        rules = [self._rules.start(search) for _, search in ready]
        wait(rules, _RULES_SECONDS if all(each.may_retry for _, each in ready) else None)
        prepared = [self._prepare(*each, own) for each, own in zip(ready, rules, strict=True)]
        results: dict[str, wire.SearchResult] = {}
        # Any searches can share their passes. Scores can if they have the same options.
        groups: dict[object, list[_Ready]] = {}
        # A search runs only if every rank is ready for it.
        states = ranks.highest(
            [_DECLINED if isinstance(job, str) else _BUSY * (job is None) for job in prepared]
        )
        for (prompt, search), job, state in zip(ready, prepared, states, strict=True):
            if state != _BUSY:
                self._rules.forget(search)
            if isinstance(job, str) or state == _DECLINED:
                reason = job if isinstance(job, str) else "another rank cannot run it"
                results[prompt.request_id] = wire.SearchResult(declined=reason)
            elif job is None or state == _BUSY:
                results[prompt.request_id] = wire.SearchResult(busy=True)
            else:
                groups.setdefault(job.score and job.query.options, []).append(job)
        with self.working():
            for jobs in groups.values():
                for wave in budget.waves([job.slots for job in jobs], self.slots):
                    results |= self._run_safely([jobs[number] for number in wave])
        return results

    def _prepare(
        self, prompt: Prompt, search: wire.Search, rules: Future[Ruled]
    ) -> _Ready | str | None:
        """The job, or why it must fall back to steps. None while its rules are being worked out."""
        if not self._has_slots:
            return "the worker has no memory for searches"
        if not rules.done():
            return None
        try:
            trie, bonuses = rules.result()
            if self._tries is not None:
                self._tries.upload_served(search.recipe)
            query = Query(trie, search.options, bonuses)
            score = search if isinstance(search, wire.Score) else None
            slots = score.nodes if score else query.most_nodes(search.eos_token_ids)
        except Exception as error:
            return f"the worker does not have its trie: {error}"
        if (score.depth if score else slots) > self.slots:  # A score can run in several passes.
            return f"it may run {slots:,} tokens, and search_memory holds {self.slots:,}"
        return _Ready(prompt, query, search.eos_token_ids, slots, score)

    def _run_safely(self, wave: list[_Ready]) -> dict[str, wire.SearchResult]:
        """After a failure, each search runs again alone, so that only the culprit is lost."""
        try:
            with ranks.together():
                return self._score(wave) if wave[0].score else self._run(wave)
        except Exception as error:
            logger.exception("A pass of %d searches or scores failed", len(wave))
            failure = f"{type(error).__name__}: {error}"
        if len(wave) == 1:
            return {wave[0].prompt.request_id: wire.SearchResult(failed=failure)}
        return {name: result for job in wave for name, result in self._run_safely([job]).items()}

    def _run(self, wave: list[_Ready]) -> dict[str, wire.SearchResult]:
        eos, rounding = wave[0].eos_token_ids, self.model.noise.rounding(self.model.dtype)
        search = BeamSearch([job.query for job in wave], eos, rounding)
        runner = self.runner_for([job.prompt for job in wave], search.is_exact)
        # Nodes that no beam reaches may only take the slots that are spare, a share at each level.
        spare = self.slots - sum(job.slots for job in wave)
        waste = spare // max(job.query.limit(eos) for job in wave)
        assert runner.look_ahead is not None
        runner.look_ahead = runner.look_ahead._replace(waste=min(runner.look_ahead.waste, waste))
        run_search(search, runner)
        return {
            job.prompt.request_id: wire.SearchResult(failed=failure)
            if (failure := search.failure(number))
            else _result(runner, number, search.found(number))
            for number, job in enumerate(wave)
        }

    def _score(self, wave: list[_Ready]) -> dict[str, wire.SearchResult]:
        scores = [job.score for job in wave if job.score]
        ends = [np.frombuffer(score.ends, np.int32).astype(np.int64) for score in scores]
        rows = [Ragged(own, np.arange(len(own) + 1)) for own in ends]
        # A score that has more nodes than there are slots is alone in its wave.
        fits = wave[0].slots <= self.slots
        most_leaves = sum(map(len, ends)) if fits else self.slots // scores[0].depth
        search = BeamSearch([job.query for job in wave], wave[0].eos_token_ids)
        runner = self.runner_for([job.prompt for job in wave])
        logprobs = run_scores(search, rows, runner, most_leaves)
        with runner.waiting():
            each = np.split(fetch(logprobs), np.cumsum(list(map(len, ends)))[:-1])
        return {
            job.prompt.request_id: _result(runner, number, [each[number]])
            for number, job in enumerate(wave)
        }


def _result(runner: WorkerRunner, prompt: int, arrays: Iterable[Array]) -> wire.SearchResult:
    nodes, passes = runner.counts[:, prompt].tolist()
    return wire.SearchResult(pack(arrays), nodes=nodes, passes=passes)
