"""What vLLM loads through its entry-point groups, in each of its processes."""

import importlib
import logging
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.switches import disabled
from gen_plugins.vllm import hooks

# Below "vllm", so that it shares vLLM's handlers and level.
logger = logging.getLogger("vllm.gen_plugins")


def register_trie() -> None:
    if not disabled("trie"):
        importlib.import_module("gen_plugins.vllm.plugin").install()


class Routes:
    """The endpoint plugin. vLLM loads it only when VLLM_PLUGINS names it."""

    name = "gen_plugins_routes"
    required_tasks = ("generate",)

    def attach_router(self, app: Any) -> None:
        if disabled("trie") or disabled("routes"):
            return
        if reason := hooks.misfit("routes"):
            raise InputError(f"{self.name} does not fit this version of vLLM: {reason}")
        app.include_router(importlib.import_module("gen_plugins.vllm.frontend.routes").router)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """The routes find all that they need in vLLM's own state."""


def register_detokenizer() -> None:
    _register_text_plugin("detokenizer")


def register_token_text() -> None:
    _register_text_plugin("token_text")


def _register_text_plugin(name: str) -> None:
    """vLLM is whole without a text plugin, so one that does not fit steps aside."""
    if disabled(name):
        return
    if reason := hooks.misfit(name):
        logger.warning("gen_plugins_%s is off, as it does not fit this vLLM: %s", name, reason)
        return
    importlib.import_module(f"gen_plugins.vllm.text.{name}").install()
