"""The engines that `search` and `eval` run their jobs on."""

from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError, require

from .jobs import Checkpoint, Job


class Transformers:
    """A transformers model, on one device."""

    lines_at_once = 64

    def __init__(self, model: Checkpoint, device: str | None, dtype: str | None) -> None:
        usable, is_seq2seq = _usable(device), model.load("AutoConfig").is_encoder_decoder
        kind = "AutoModelForSeq2SeqLM" if is_seq2seq else "AutoModelForCausalLM"
        dtype = dtype or ("float32" if usable.type == "cpu" else "auto")
        self._model = model.load(kind, dtype=dtype).to(usable)

    def search(self, jobs: list[Job], options: SearchOptions) -> list[list[Hit]]:
        """The hits of each job."""
        from gen_plugins import hf

        prompts, tries, boosts = map(list, zip(*jobs, strict=True))
        return hf.search(self._model, tries, prompts, boost=boosts, **vars(options))


def _usable(device: str | None) -> Any:
    torch = require("torch", "transformers")
    try:
        return torch.empty(
            0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"--device {device}: {error!s:.200}") from None
