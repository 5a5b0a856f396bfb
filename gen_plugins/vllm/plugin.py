"""Adds the flags, and wakes the other hooks in each process that is handed a configured trie."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend import flags
from gen_plugins.vllm.settings import KEY, Settings


def install() -> None:
    """Whatever fits is wrapped even if the rest does not, so that a configured trie is refused."""
    wrappers: dict[hooks.Target, Callable[..., Any]] = {
        hooks.ADD_FLAGS: flags.add_cli_args,
        hooks.PARSE_FLAGS: flags.parse_args,
        hooks.READ_FLAGS: flags.from_cli_args,
        hooks.MAKE_CONFIG: _make_config,
        hooks.START_GRAMMARS: _start_grammars,
        hooks.START_WORKER: _start_worker,
    }
    if not hooks.fits(hooks.MAKE_CONFIG):
        return  # Without the flags, a command that names a trie does not start.
    for target, wrapper in wrappers.items():
        if hooks.fits(target):
            hooks.wrap(target, wrapper)


def _make_config(original: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs before any weights load: in the launcher, and in each front end."""
    command = getattr(engine_args, "gen_plugins_command", None)
    try:
        settings = Settings.of(engine_args.additional_config)
        if settings is None:
            return original(engine_args, *args, **kwargs)
        _refuse_other_front_ends(command)
        if reason := hooks.misfit("trie"):
            raise InputError(f"the trie backend does not fit this version of vLLM: {reason}")
        from gen_plugins.vllm.frontend import startup

        engine_args.additional_config = engine_args.additional_config | {KEY: asdict(settings)}
        return startup.configure(settings, lambda: original(engine_args, *args, **kwargs))
    except GenPluginsError as error:
        if command is None:
            raise
        sys.exit(f"gen-plugins: {error}")


def _refuse_other_front_ends(command: Any) -> None:
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() not in ("", "0"):
        raise InputError(
            "vLLM's Rust front end cannot enforce a trie. Unset VLLM_USE_RUST_FRONTEND"
        )
    if getattr(command, "grpc", False):
        raise InputError("vLLM's gRPC front end cannot enforce a trie. Leave out --grpc")


def _start_grammars(original: Callable[..., None], manager: Any, vllm_config: Any) -> None:
    if Settings.of(vllm_config.additional_config):
        from gen_plugins.vllm.engine import grammar as backend

        backend.install()
    original(manager, vllm_config)


def _start_worker(
    original: Callable[..., None], worker: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    if Settings.of(vllm_config.additional_config):
        from gen_plugins.vllm.worker import beam_steps as sampler

        sampler.install()
    original(worker, vllm_config, *args, **kwargs)
