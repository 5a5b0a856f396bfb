"""Everything that we import, wrap, call or read in vLLM, gathered from the tables of its processes.

Importing this module does not import vLLM. To follow a new release, start here.
"""

from gen_plugins import internals
from gen_plugins.errors import InputError
from gen_plugins.internals import Entry, Imports
from gen_plugins.vllm.compat import engine, frontend, text, worker

TESTED_VERSIONS = ("0.34.", "0.35.", "0.36.")

# Wrapped for everyone, so that a configured trie is never overlooked.
AT_LOAD = (*frontend.AT_LOAD, *engine.AT_LOAD, *worker.AT_LOAD)

# By the name that turns each part off. Without "trie" the start fails, and the rest step aside.
LEDGER: dict[str, tuple[Entry, ...]] = {
    "trie": (*AT_LOAD, *frontend.WITH_TRIES, *engine.WITH_TRIES, *worker.WITH_TRIES),
    "worker_search": (*worker.LIFE_CYCLE, *worker.SEARCH),
    "routes": frontend.ROUTES,
    "detokenizer": text.DETOKENIZER,
    "token_text": text.TOKEN_TEXT,
}
IMPORTS = {e.path: e.module for part in LEDGER.values() for e in part if isinstance(e, Imports)}


def misfit(part: str, *, deep: bool = False) -> str | None:
    """Why the part does not fit the installed vLLM, or None if it does."""
    return internals.misfit(LEDGER[part], deep=deep)


def check_fit(part: str) -> None:
    if reason := misfit(part):
        raise InputError(f"gen_plugins_{part} does not fit this version of vLLM: {reason}")
