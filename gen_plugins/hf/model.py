"""What the adapter requires of a transformers model, and what it reads from the model's config."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.hf.ledger import misfit
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.fit import as_eos_ids, check_special_tokens, check_tokenizer
from gen_plugins.trie.trie import Trie, view_of

_eager = threading.RLock()  # The stance of torch.compile belongs to the whole process.


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def dtype_of(model: Any) -> torch.dtype:
    """What the model computes in: its own dtype, unless autocast is on."""
    device = model.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return model.dtype


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT model, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_generates(model: Any) -> None:
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise InputTypeError(
            "model must be a transformers model that generates, as AutoModelForCausalLM and "
            f"AutoModelForSeq2SeqLM give, not {type(model).__name__}"
        )


def check_searchable(model: Any) -> None:
    check_generates(model)
    if reason := misfit():
        raise InputError(
            f"the beam searches do not fit transformers {transformers.__version__}: {reason}. "
            "Upgrade gen-plugins, or use TrieLogitsProcessor"
        )
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    if torch.distributed.get_world_size() > 1 and (
        is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))
    ):
        raise InputError(
            "a search or a score cannot run on a model sharded by FSDP or ZeRO-3: ranks would make "
            "different numbers of passes, and hang. Use an unsharded copy, or "
            "TrieLogitsProcessor and token_logprobs"
        )


def check_tries(model: Any, tries: Iterable[Trie], tokenizer: Any) -> None:
    """Refuse a trie that is another tokenizer's. With no tokenizer, only a plain case shows."""
    eos = model.generation_config.eos_token_id
    for trie in {id(view_of(trie).wide): trie for trie in tries}.values():  # Filters share it.
        if tokenizer is not None:
            check_tokenizer(trie, tokenizer)
        elif eos is not None:
            check_special_tokens(trie, as_eos_ids(eos))


def check_lengths(model: Any, prompt_tokens: Array, new_tokens: Array) -> None:
    """Refuse a prompt that is empty, or that leaves no room for its answer. Both are [prompts]."""
    if not prompt_tokens.all():
        raise InputError(f"prompt {prompt_tokens.argmin()} is empty")
    config = text_config(model)
    if (getattr(config, "rope_parameters", None) or {}).get("factor", 1) > 1:
        return  # Scaled rotary positions may reach past the stated number.
    names = "max_position_embeddings", "max_target_positions"
    room = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    needed = prompt_tokens + new_tokens - 1
    if model.config.is_encoder_decoder:
        needed = np.maximum(prompt_tokens, new_tokens + 1)
    if 0 < room < needed.max():
        raise InputError(
            f"prompt {needed.argmax()} and the longest item need {needed.max():,} positions, and "
            f"the model has {room:,}. Shorten the prompt or set max_new_tokens"
        )


@contextmanager
def temporarily_set(modules: Iterable[nn.Module], name: str, value: Any) -> Iterator[None]:
    """Give each module an attribute of its own, and afterwards put back what it had."""
    before = [(vars(module), vars(module).get(name)) for module in modules]
    for own, _ in before:
        own[name] = value
    try:
        yield
    finally:
        for own, old in before:
            if old is None:
                del own[name]
            else:
                own[name] = old


def in_eval_mode(model: Any) -> AbstractContextManager[None]:
    """Turns dropout off, and afterwards gives each module back its own mode."""
    return temporarily_set([part for part in model.modules() if part.training], "training", False)


@contextmanager
def uncompiled(model: Any) -> Iterator[None]:
    """Run compiled parts eagerly, since a tree cannot be traced and its shapes keep changing."""
    if not any(
        part._compiled_call_impl or hasattr(vars(part).get("forward"), "get_compiler_config")
        for part in model.modules()
    ):
        yield
        return
    with _eager, torch.compiler.set_stance("force_eager"):
        yield
