"""The check that a fast path must pass before it is used: a small tree, run in both ways."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.kernels.agreement import logits_agree
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import Runner, in_order

# Cousins that differ only in their ancestors, and in their order.
_PATHS = [(0, 1, 2), (0, 2, 1), (1, 2, 0)]
_PREFIXES = sorted({p[:n] for p in _PATHS for n in range(4)}, key=lambda p: (len(p), p))


class Unsupported(Exception):
    """The model does something that a fast path cannot follow. The message says what."""


class ProbeTree:
    """A tree of three levels and eight nodes beneath its root."""

    nodes, depth = len(_PREFIXES) - 1, len(_PREFIXES[-1])

    def __init__(self, vocab_size: int) -> None:
        tokens = [vocab_size * share // 7 for share in (2, 3, 4)]  # Special ones keep to the ends.
        # The tokens of each node, from the root down, a level at a time.
        self.prefixes = [[tokens[number] for number in prefix] for prefix in _PREFIXES]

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

    def check(self, runner: Runner, expected: Tensor) -> None:
        """Raise unless the runner gives the `expected` logits."""
        self.compare(
            self.logits(runner, len(expected) // len(self.prefixes)), expected, runner.dtype
        )

    def check_narrowed(self, runner: Runner, expected: Tensor) -> None:
        """The same for the prompts alone, with the output layer narrowed to some 500 tokens."""
        size, nodes = expected.shape[1], self.batch(len(expected) // len(self.prefixes))
        columns = Columns(np.arange(1, size, max(size // 500, 2)))
        parts = runner.run(nodes.take(nodes.depths == 0), runner.output_layer(columns))
        expected = expected[:: len(self.prefixes), columns.on(expected.device)]
        self.compare(torch.cat(list(parts)), expected, runner.dtype)

    @staticmethod
    def compare(found: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
        if not logits_agree(found, expected, dtype):
            raise Unsupported("a self-check gave other logits than the plain path")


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
