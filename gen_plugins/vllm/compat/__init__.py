"""All that we import from vLLM, wrap in it or read of it. No other module imports vLLM.

`from gen_plugins.vllm.compat import SamplingParams` gives any name that the ledger lists under
`Imports`, and no other. vLLM's module is imported only then.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    modules = importlib.import_module(f"{__name__}.ledger").IMPORTS if name not in _OURS else {}
    if name not in modules:
        raise AttributeError(f"the ledger does not list {name!r} among our imports from vLLM")
    return getattr(importlib.import_module(modules[name]), name)


_OURS = ("config", "engine", "frontend", "hooks", "ledger", "text", "worker")  # Submodules.
