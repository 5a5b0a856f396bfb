"""A name or a folder stands for what transformers' AutoTokenizer makes of it.

Most of its classes keep only the vocabulary of a tokenizer.json, and bring their own way to split
and join text. Without transformers, the file is used only as far as it is known to give the same.
"""

from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, MissingExtraError, require
from gen_plugins.text import files
from gen_plugins.text.families import hub_decoders, ranks, splits


class _Class(NamedTuple):
    """The steps that a class of transformers builds. Each names some settings that must match."""

    decoder: list[dict[str, Any]]
    encoder: list[dict[str, Any]] | None = None  # The normalizers, then the pre-tokenizers.


_BYTES = {"type": "ByteLevel"}
_UNSPACED = _BYTES | {"add_prefix_space": False}
_GPT2 = _Class([_BYTES], [_UNSPACED | {"use_regex": True}])
_QWEN = {"type": "Split", "pattern": {"Regex": splits.QWEN}}
_SPACED = {"type": "Metaspace", "add_prefix_space": True, "prepend_scheme": "always"}
_CLASSES = {
    **dict.fromkeys(("gpt2", "roberta", "bart"), _GPT2),
    "qwen2": _Class([_BYTES], [{"type": "NFC"}, _QWEN, _UNSPACED | {"use_regex": False}]),
    "t5": _Class([_SPACED], [{"type": "Precompiled"}, {"type": "WhitespaceSplit"}, _SPACED]),
    "xlmroberta": _Class([_SPACED]),
    "bert": _Class(hub_decoders.USUAL_DECODERS[4]),
    "llama": _Class(hub_decoders.USUAL_DECODERS[1]),
    "gemma": _Class(hub_decoders.USUAL_DECODERS[2]),
}
_AS_IN_THE_FILE = ("pretrained", "tokenizersbackend")


class Found(NamedTuple):
    tokenizer: Any  # Of transformers. If None, the folder's file is read as it is.
    cannot_encode: Exception | None = None  # Then only its tokens and its decoding hold.
    # The file as its class would rebuild it. Where the two encode alike, either is right.
    twin: dict[str, Any] | None = None


def is_configured(folder: Path) -> bool:
    return (folder / files.CONFIG).exists() or (folder / files.MODEL_CONFIG).exists()


def load(name_or_folder: str, revision: str | None, folder: Path, file: Path) -> Found:
    """`file` is what `files.choose` gives for the folder."""
    if not file.is_dir() and not is_configured(folder):
        return Found(None)
    try:
        auto = require("transformers", "transformers").AutoTokenizer
        return Found(
            auto.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
        )
    except Exception as error:  # It passes on whatever its parsers raise.
        if file.is_dir() or files.is_sentence_piece(file):  # A class may renumber the pieces.
            raise
        if file.name != files.JSON:
            return Found(None)
        decodes, encodes, twin = _agreement(folder, file)
        kind = MissingExtraError if isinstance(error, MissingExtraError) else InputError
        refusal = kind(
            f"transformers may read {name_or_folder} otherwise than its {file.name} says, "
            f"and {error}"
        )
        if not decodes:
            raise refusal from error
        return Found(None) if encodes else Found(None, refusal, twin)


def _agreement(folder: Path, file: Path) -> tuple[bool, bool, dict[str, Any] | None]:
    """Whether AutoTokenizer is known to decode, and to encode, as the file does; and any twin."""
    document, config = files.read_config(file), files.read_config(folder / files.CONFIG)
    if not _has_every_added_token(folder, document, config):
        return False, False, None
    model = files.read_config(folder / files.MODEL_CONFIG)
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    name = (
        str(name or "pretrained")
        .lower()
        .replace("-", "")
        .removesuffix("fast")
        .removesuffix("tokenizer")
    )
    if "backend" in config or "auto_map" in config:  # The class itself wrote the file.
        return True, True, None
    adds_space = config.get("add_prefix_space")
    if name in _AS_IN_THE_FILE:
        return True, not adds_space, None
    if (known := _CLASSES.get(name)) is None or (name == "llama" and adds_space is False):
        return False, False, None
    decodes = _are(hub_decoders.flatten(document.get("decoder")), known.decoder)
    steps = [*_steps(document.get("normalizer")), *_steps(document.get("pre_tokenizer"))]
    merges = {"dropout": None, "ignore_merges": False}
    is_usual = not (adds_space and name != "t5") and not any(map(document["model"].get, merges))
    encodes = decodes and is_usual and known.encoder is not None and _are(steps, known.encoder)
    if known is not _GPT2:
        return decodes, encodes, None
    split = _BYTES | {"add_prefix_space": bool(adds_space), "trim_offsets": True}
    rebuilt = {"normalizer": None, "pre_tokenizer": split, "model": document["model"] | merges}
    return decodes, encodes, document | rebuilt


def _has_every_added_token(folder: Path, document: dict[str, Any], config: dict[str, Any]) -> bool:
    in_file = {token["content"]: token for token in document.get("added_tokens") or ()}
    added = dict(files.read_config(folder / "added_tokens.json"))
    special = ranks.named_specials(config | files.read_config(folder / "special_tokens_map.json"))
    for key, token in (config.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = int(key)
    return all(in_file.get(text, {}).get("id") == id for text, id in added.items()) and all(
        in_file.get(text, {}).get("special") for text in special if isinstance(text, str)
    )


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    parts = stage.get("normalizers") or stage.get("pretokenizers") or ()
    return [step for part in parts for step in _steps(part)]


def _are(steps: list[dict[str, Any]], expected: list[dict[str, Any]]) -> bool:
    """A setting that a file leaves out has its default, which is what the classes use."""
    return len(steps) == len(expected) and all(
        step.get(name, value) == value
        for step, settings in zip(steps, expected, strict=True)
        for name, value in settings.items()
    )
