"""What vLLM loads through its entry-point groups, in each of its processes."""

from typing import Any

from gen_plugins.switches import disabled
from gen_plugins.vllm.compat import hooks, ledger
from gen_plugins.vllm.log import logger


def register_trie() -> None:
    """Whatever fits is wrapped even if the rest does not, so that a configured trie is refused."""
    if not disabled("trie"):
        hooks.install(ledger.AT_LOAD)


class Routes:
    """The endpoint plugin, for those who name it in VLLM_PLUGINS instead of giving the flag."""

    name = "gen_plugins_routes"
    required_tasks = ("generate",)

    def attach_router(self, app: Any) -> None:
        from gen_plugins.vllm.frontend.startup import attach_routes

        attach_routes(app)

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
    if reason := ledger.misfit(name):
        logger.warning("gen_plugins_%s is off, as it does not fit this vLLM: %s", name, reason)
        return
    hooks.install(ledger.LEDGER[name])
