"""Gives each prompt the LoRA adapter that `adapter_names` names for it.

PEFT's `generate` puts a hook on each layer, which names an adapter for each of `generate`'s rows.
A search has other rows, so it runs one adapter's prompts at a time, under hooks of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gen_plugins.errors import InputError

_names: ContextVar[list[str] | None] = ContextVar("adapter_names", default=None)


@contextmanager
def adapters_taken_over(model: Any) -> Iterator[list[str]]:
    """Replace PEFT's hooks, and yield its names, if any. PEFT leaves hooks behind on an error."""
    modules = model.modules() if hasattr(model, "peft_config") else ()
    hooks = [
        (module, key, hook.keywords)
        for module in modules
        for key, hook in module._forward_pre_hooks.items()
        if getattr(hook, "keywords", {}).keys() & {"adapter_names", "alora_offsets"}
    ]
    try:
        if any("alora_offsets" in given for *_, given in hooks):
            raise InputError("a search cannot run an activated LoRA. Use TrieLogitsProcessor")
        for module, key, _ in hooks:
            module._forward_pre_hooks[key] = _name_rows
        yield list(hooks[0][2]["adapter_names"]) if hooks else []
    finally:
        for module, key, _ in hooks:
            module._forward_pre_hooks.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


@contextmanager
def using_adapters(names: Sequence[str]) -> Iterator[None]:
    """Run the model with one adapter for all rows, or with one for each."""
    token = _names.set(list(names))
    try:
        yield
    finally:
        _names.reset(token)


def _name_rows(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if names := _names.get():
        kwargs["adapter_names"] = names * len(args[0]) if len(names) == 1 else names
    return args, kwargs
