"""Lets a kernel change logits in place, without spoiling a gradient.

The kernels write behind autograd's back. An operation such as tanh keeps its result for the
backward pass, and would find -inf there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gen_plugins.errors import InputError


@contextmanager
def writable(logits: Tensor) -> Iterator[Tensor]:
    """Yield logits that a kernel may change, with adjacent columns. A copy is written back."""
    if not logits.requires_grad and logits.stride(1) == 1:
        yield logits
        torch.autograd.graph.increment_version(logits)  # They may be a detached alias.
        return
    masked = logits.detach().clone(memory_format=torch.contiguous_format)
    yield masked
    if not logits.requires_grad:
        logits.copy_(masked)
        return
    owner = logits if logits._base is None else logits._base
    if owner.is_leaf:
        logits.detach().copy_(masked)
        return
    _copy_saved_result(owner.grad_fn)
    try:
        logits.copy_(torch.where(masked.isneginf() | logits.isneginf(), masked, logits))
    except RuntimeError:  # Autograd cannot follow a change to a view from `unbind` or `split`.
        _refuse_backward(owner.grad_fn)
        logits.data.copy_(masked)


def _copy_saved_result(node: Any) -> None:
    """If the operation that made the logits keeps them, give it a copy of its own."""
    if hasattr(node, "_raw_saved_result"):
        try:
            node._raw_saved_result.register_hooks(
                lambda saved: saved.detach().clone(), lambda copy: copy
            )
        except RuntimeError:  # It has hooks already, as under checkpointing.
            _refuse_backward(node)


def _refuse_backward(node: Any) -> None:
    """Make the backward pass raise. Raising now would stop callers who never want a gradient."""

    def refuse(_: Any) -> None:
        raise InputError(
            "these logits were masked in place where autograd cannot follow, so their gradient "
            "would be wrong. Mask logits.clone(), or use token_logprobs"
        )

    node.register_prehook(refuse)
