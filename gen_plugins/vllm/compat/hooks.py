"""The one way to wrap something in vLLM. The tables beside this file say what is wrapped."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gen_plugins.internals import Calls, Entry

Original = Callable[..., Any]  # The function of vLLM's that a wrapper stands in for.


@dataclass(frozen=True, kw_only=True)
class Wraps(Calls):
    """Each call of the target becomes `wrapper(original, *args, **kwargs)`.

    `args` starts with `self` or `cls` where the target has one. A wrapper names only the leading
    parameters that it needs, and passes the rest on. A module that has imported a plain function
    by name keeps the original, so name that module in the target.
    """

    by: str  # The wrapper, as "module:function" within `gen_plugins.vllm`.

    def wrapper(self) -> Callable[..., Any]:
        module, _, name = self.by.partition(":")
        return getattr(importlib.import_module(f"gen_plugins.vllm.{module}"), name)


def install(table: Iterable[Entry], subclass: type | None = None) -> None:
    """Wrap each target that fits. With `subclass`, wrap its own version of each method."""
    for entry in table:
        applies = subclass is None or hasattr(subclass, entry.path.rpartition(".")[2])
        if isinstance(entry, Wraps) and applies and entry.exists() and entry.misfit() is None:
            wrap(entry, entry.wrapper(), subclass)


def wrap(target: Entry, wrapper: Callable[..., Any], subclass: type | None = None) -> None:
    """Applying the same wrapper again does nothing, and different wrappers nest."""
    owner, name, found = target.find()
    if subclass is not None:
        owner, found = subclass, getattr(subclass, name)
    original = getattr(found, "__func__", found)
    applied = getattr(original, "_gen_plugins_wrappers", ())
    if wrapper in applied:
        return

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(hooked)["_gen_plugins_wrappers"] = (*applied, wrapper)
    decorated = isinstance(found, classmethod | staticmethod)
    setattr(owner, name, type(found)(hooked) if decorated else hooked)
