"""Gives a request with a trie its grammar. Every other request only passes through."""

from typing import Any

from gen_plugins.vllm import wire
from gen_plugins.vllm.compat.hooks import Original


def start_grammar(
    original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    """Ours never enter the manager's backends, of which releases before 0.35 allow just one."""
    mask = wire.received(getattr(request, "sampling_params", None))
    if not isinstance(mask, wire.Mask) or mask.on_device:
        return original(manager, request, *args, **kwargs)
    from gen_plugins.vllm.engine import grammar

    wire.send(request.sampling_params, None)  # The workers have no use for it.
    return grammar.give(manager, request.structured_output_request, mask)
