"""`gen-plugins doctor`."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from gen_plugins import Detokenizer, GenPluginsError, Trie, registry
from gen_plugins.rows.encoder import Encoder
from gen_plugins.switches import disabled
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.installed import named_trie
from gen_plugins.trie.trie import knows_its_tokenizer
from gen_plugins.vllm.compat import ledger

from .output import print_table

Finding = tuple[str, str]
PROBLEM = "PROBLEM: "


def doctor(
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer's name or path.")] = None,
    trie: Annotated[
        Path | None, typer.Option(help="A trie file, or an installed trie's name.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of --tokenizer, on the Hub.")] = None,
) -> None:
    """Show what will run here, and exit with 1 if something is wrong."""
    findings = [*_versions(), *_hooks(), *_kernels(), *_entries()]
    findings += _files(tokenizer, trie, revision)
    print_table(findings)
    if any(text.startswith(PROBLEM) for _, text in findings):
        raise typer.Exit(1)


def _versions() -> Iterator[Finding]:
    yield "python", platform.python_version()
    for name in ("gen-plugins", "tokenizers", "torch", "triton", "transformers", "vllm"):
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"


def _hooks() -> Iterator[Finding]:
    if find_spec("transformers") and find_spec("torch"):
        from gen_plugins.hf.ledger import misfit

        reason = misfit(deep=True)
        yield "transformers' internals", PROBLEM + reason if reason else "all fit"
    allowed = os.environ.get("VLLM_PLUGINS")
    for part in ledger.LEDGER if find_spec("vllm") else ():
        name = f"gen_plugins_{part}"
        plugin = "gen_plugins_trie" if part in ("routes", "worker_search") else name
        if disabled(part) or disabled(plugin.removeprefix("gen_plugins_")):
            yield name, "off, by GEN_PLUGINS_DISABLE"
        elif allowed is not None and plugin not in allowed.split(","):
            yield name, f"off, as VLLM_PLUGINS does not name {'it' if plugin == name else plugin}"
        elif reason := ledger.misfit(part, deep=True):
            yield name, PROBLEM + reason
        else:
            yield name, "all hooks fit"


def _kernels() -> Iterator[Finding]:
    if find_spec("torch"):
        import torch

        from gen_plugins.kernels.backends import automatic

        for device in ("cpu", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))):
            yield f"kernels on {device}", f"the {automatic(torch.device(device))} backend"


def _entries() -> Iterator[Finding]:
    for group in (registry.FORMATS, registry.TRIES):
        working = []
        for name in registry.entries(group):
            try:
                registry.load(group, name)
                working.append(name)
            except GenPluginsError as error:
                yield group, PROBLEM + str(error)
        yield group, ", ".join(working) or "none"


def _files(tokenizer: str | None, path: Path | None, revision: str | None) -> Iterator[Finding]:
    if tokenizer is not None:
        try:
            reason = Detokenizer.from_pretrained(tokenizer, revision=revision).fallback_reason
            yield "detokenizer", f"exact but slower: {reason}" if reason else "fast path"
        except GenPluginsError as error:
            yield "detokenizer", PROBLEM + str(error)
    if path is not None:
        try:
            is_name = not path.exists() and str(path) in registry.entries(registry.TRIES)
            source = named_trie(str(path)) if is_name else path
            trie = source if isinstance(source, Trie) else Trie.load(source)
            yield "trie", f"whole, with {len(trie):,} sequences"
            if not knows_its_tokenizer(trie):
                yield "trie", "built without a tokenizer, so none can be checked against it"
            elif tokenizer is not None:
                check_tokenizer(trie, Encoder(tokenizer, revision))
                yield "trie", "matches the tokenizer"
        except GenPluginsError as error:
            yield "trie", PROBLEM + str(error)
