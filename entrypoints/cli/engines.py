"""The engines that `search` and `eval` run their jobs on. Both give the same hits."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gen_plugins import vllm
from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError, require
from gen_plugins.vllm import compat
from gen_plugins.vllm.settings import check_widths

from .flags import EngineName, Precision, json_object
from .jobs import Job, Jobs


def choose_engine(
    name: EngineName,
    arguments: str | None,
    device: str | None,
    dtype: Precision | None,
    searches: Iterable[SearchOptions],
) -> Callable[[Jobs], "Engine"]:
    """Check an engine's flags and searches, which is quick. The result starts the engine."""
    if name is EngineName.transformers:
        if arguments is not None:
            raise InputError("--engine-args is for --engine vllm")
        return partial(Transformers, device=device, dtype=dtype and dtype.value)
    if device is not None:
        raise InputError("--device is for transformers. For vLLM, set CUDA_VISIBLE_DEVICES")
    for options in searches:
        check_widths(options)
    given = {} if arguments is None else json_object(arguments, "--engine-args")
    return partial(Vllm, arguments=given, dtype=dtype and dtype.value)


class Transformers:
    """A transformers model, on one device."""

    lines_at_once = 64  # How many are searched together, and then written.

    def __init__(self, jobs: Jobs, device: str | None, dtype: str | None) -> None:
        usable, is_seq2seq = _usable(device), jobs.model.load("AutoConfig").is_encoder_decoder
        kind = "AutoModelForSeq2SeqLM" if is_seq2seq else "AutoModelForCausalLM"
        dtype = dtype or ("float32" if usable.type == "cpu" else "auto")
        self._model = jobs.model.load(kind, dtype=dtype).to(usable)

    def search(self, jobs: list[Job], options: SearchOptions) -> list[list[Hit]]:
        """The hits of each job. It raises a `GenPluginsError` if any job is bad."""
        from gen_plugins import hf

        prompts, boosts, tries, _ = map(list, zip(*jobs, strict=True))
        return hf.search(self._model, tries, prompts, boost=boosts, **vars(options))

    def forget_prompts(self) -> None:
        """Nothing is kept between two searches."""


def _usable(device: str | None) -> Any:
    torch = require("torch", "transformers")
    try:
        usual = "cuda" if not device and torch.cuda.is_available() else "cpu"
        return torch.empty(0, device=device or usual).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"--device {device}: {error!s:.200}") from None


class Vllm:
    """An offline vLLM engine. `arguments` go to `vllm.LLM`."""

    lines_at_once = 1024  # The engine runs dry at the end of each batch, so batches are large.

    def __init__(self, jobs: Jobs, arguments: dict[str, Any], dtype: str | None) -> None:
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        flags = {key: v for key, v in (("revision", jobs.model.revision), ("dtype", dtype)) if v}
        defaults = {"skip_tokenizer_init": True} if jobs.tokenizer is None else {}
        with _quiet_output():
            require("vllm", "vllm")
            kind = compat.LLM
            try:
                config = {**arguments.pop("additional_config", {})}
                # With no reloading, all the lines see one version of the catalog.
                ours = {"tries": {"items": str(jobs.path)}, "reload_interval": 0}
                config["gen_plugins"] = config.get("gen_plugins", {}) | ours
                self._llm = kind(
                    jobs.model.name, additional_config=config, **flags, **defaults | arguments
                )
            except Exception as error:  # A wrong argument can raise anything.
                raise InputError(f"vLLM did not start: {error!s:.1000}") from error

    def search(self, jobs: list[Job], options: SearchOptions) -> list[list[Hit]]:
        prompts = [{"prompt_token_ids": job.token_ids} for job in jobs]
        rules: dict[str, Any] = {key: [job.filters[key] for job in jobs] for key in jobs[0].filters}
        boosts = [job.boost for job in jobs]
        try:
            return vllm.search(self._llm, "items", prompts, boost=boosts, **rules, **vars(options))
        except (OverflowError, ValueError, compat.VLLMValidationError) as error:
            raise InputError(str(error)) from error  # Such as a prompt that is too long.

    def forget_prompts(self) -> None:
        """Empty the cache of prompts, so that the next search pays for its own."""
        self._llm.reset_prefix_cache()


Engine = Transformers | Vllm


@contextmanager
def _quiet_output() -> Iterator[None]:
    """Send what this process prints, and all that those it starts ever print, to standard error.

    Standard output is for the results, and libraries beneath vLLM write to it from C++.
    """
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
