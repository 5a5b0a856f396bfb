"""The check that a fast path must pass before it is used: a small tree, run in both ways."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.noise import Noise, row_errors
from gen_plugins.runtime.runner import Runner, in_order

# Cousins that differ only in their ancestors, and in their order.
_PATHS = [(0, 1, 2), (0, 2, 1), (1, 2, 0)]
_PREFIXES = sorted({p[:n] for p in _PATHS for n in range(4)}, key=lambda p: (len(p), p))
_CLEARLY_NEARER = 0.85  # An error that is this share of another is smaller by more than chance.
_OTHER_LOGITS = "a self-check gave other logits than the plain path"


class Unsupported(Exception):
    """The model does something that a fast path cannot follow. The message says what."""


class ProbeTree:
    """A tree of three levels and eight nodes beneath its root."""

    nodes, depth = len(_PREFIXES) - 1, len(_PREFIXES[-1])

    def __init__(self, vocab_size: int) -> None:
        tokens = [vocab_size * share // 7 for share in (2, 3, 4)]  # Special ones keep to the ends.
        # The tokens of each node, from the root down, a level at a time.
        self.prefixes = [[tokens[number] for number in prefix] for prefix in _PREFIXES]
        self.noise = Noise()  # The model's, once its engine has measured that.

    def batch(self, prompts: int = 1) -> NodeBatch:
        """The whole tree under each prompt, with the roots."""
        parents = [_PREFIXES.index(prefix[:-1]) for prefix in _PREFIXES]
        tokens, depths = [own[-1] if own else 0 for own in self.prefixes], map(len, _PREFIXES)
        one = np.array([range(len(parents)), parents, tokens, list(depths)])
        return NodeBatch(np.arange(prompts).repeat(len(parents)), *np.tile(one, prompts))

    def logits(self, runner: Runner, prompts: int = 1) -> Tensor:
        """float32 [prompts * nodes, tokens]: what the runner gives, in the order of `batch`."""
        nodes, head, parts, rows = self.batch(prompts), runner.output_layer(None), [], []
        for mask in runner.schedule(nodes.depths, is_first=True):
            rows.append(np.flatnonzero(mask))
            parts += [part.float() for part in runner.run(nodes.take(mask), head)]
        return in_order(parts, rows)

    def check(self, runner: Runner, expected: Tensor) -> Tensor:
        """Raise unless the runner gives the `expected` logits. Returns those that it gave."""
        found = self.logits(runner, len(expected) // len(self.prefixes))
        self.compare(found, expected, runner.dtype)
        return found

    def check_positions(self, runner_at: Callable[[int], Runner], expected: Tensor) -> None:
        """`check`, also for a position that is off by one, which a quantized model's noise hides.

        `runner_at(n)` must give a runner that puts each node `n` positions too far on. A wrong
        position shows in that one of those runners comes nearer than the honest one.
        """
        found = self.check(honest := runner_at(0), expected)
        if Noise().excess(found, expected, honest.dtype):
            error = float(row_errors(found, expected).mean())
            for shift in -1, 1:
                shifted = self.logits(runner_at(shift), len(expected) // len(self.prefixes))
                limit = float(row_errors(shifted, expected).mean()) / _CLEARLY_NEARER
                if error > limit:
                    raise Unsupported(
                        f"{_OTHER_LOGITS}: its positions seem off by one, as the mean error is "
                        f"{error:.2g} of a row's spread, the limit {limit:.2g}"
                    )

    def check_narrowed(self, runner: Runner, expected: Tensor) -> None:
        """The same for the prompts alone, with the output layer narrowed to some 500 tokens.

        `expected` is [prompts, tokens]. It must come from the very same hidden states, since none
        of the model's noise is allowed for.
        """
        size, nodes = expected.shape[1], self.batch(len(expected))
        columns = Columns(np.arange(1, size, max(size // 500, 2)))
        parts = runner.run(nodes.take(nodes.depths == 0), runner.output_layer(columns))
        expected = expected[:, columns.on(expected.device)]
        if excess := Noise().excess(torch.cat(list(parts)), expected, runner.dtype):
            raise Unsupported(f"{_OTHER_LOGITS}: {excess}")

    def compare(self, found: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
        if excess := self.noise.excess(found, expected, dtype):
            raise Unsupported(f"{_OTHER_LOGITS}: {excess}")


def is_plain(weight: Tensor) -> bool:
    """Whether rows can be cut from a weight: it is not quantized, sharded or offloaded."""
    is_float = weight.is_floating_point() and weight.itemsize >= 2
    return is_float and type(weight) in (Tensor, torch.nn.Parameter) and not weight.is_meta


def failure_of(check: Callable[[], object]) -> str | None:
    """Run a check. Returns why it failed, or None if it passed."""
    try:
        check()
    except Unsupported as error:
        return str(error)
    except torch.OutOfMemoryError:  # That says nothing of the model, so it must not be remembered.
        raise
    except Exception as error:  # A model that does not fit a fast path can raise anything.
        return f"a self-check failed with {type(error).__name__}: {error}"
    return None
