"""The trie plugin's start in each process. It wraps little until a trie is configured."""

from gen_plugins.vllm.compat import hooks, ledger


def install() -> None:
    """Whatever fits is wrapped even if the rest does not, so that a configured trie is refused."""
    hooks.install(ledger.AT_LOAD)
