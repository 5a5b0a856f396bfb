"""`gen-plugins search`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError, require
from gen_plugins.trie.fit import check_tokenizer

from .output import print_table


class Over(StrEnum):
    vocabulary = "vocabulary"
    allowed = "allowed"
    catalog = "catalog"


def search(
    model: Annotated[str, typer.Argument(help="A model's Hub name or folder.")],
    trie: Annotated[Path, typer.Argument(help="A trie file.")],
    prompt: Annotated[str, typer.Argument()],
    num_beams: Annotated[int, typer.Option("--num-beams", "-n", help="How many hits.")] = 10,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's turn.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="Default: enough for any item.")
    ] = None,
    length_penalty: Annotated[float, typer.Option(help="0 ranks by log-probability.")] = 1.0,
    renormalize: Annotated[
        Over, typer.Option(help="What the softmax is over: all tokens, or fewer.")
    ] = Over.vocabulary,
    score_eos: Annotated[bool, typer.Option(help="Score and count the EOS after an item.")] = True,
    sample: Annotated[bool, typer.Option("--sample", help="Draw distinct items.")] = False,
    temperature: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Rank a trie's items for one prompt, with a transformers model."""
    options: dict[str, Any] = {
        "num_beams": num_beams,
        "max_new_tokens": max_new_tokens,
        "length_penalty": length_penalty,
        "renormalize": {Over.vocabulary: False, Over.allowed: True}.get(renormalize, "catalog"),
        "score_eos": score_eos,
        "do_sample": sample,
        "temperature": temperature,
        "seed": seed,
    }
    SearchOptions(**options)  # Cheap checks come before the slow imports.
    catalog = Trie.load(trie)
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise InputError(f"cannot load the model {model}: there is no such folder")
    from gen_plugins import hf

    transformers = require("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    tokenizer = _load(transformers.AutoTokenizer, model)
    check_tokenizer(catalog, tokenizer)
    if not chat:
        ids = tokenizer(prompt).input_ids
    elif tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        raise InputError(f"{model} has no chat template; leave out --chat")
    seq2seq = _load(transformers.AutoConfig, model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    if require("torch", "transformers").cuda.is_available():
        loaded = _load(kind, model).cuda()
    else:
        loaded = _load(kind, model, dtype="float32")
    (hits,) = hf.search(loaded, catalog, [ids], **options)
    found = [(hit, tokenizer.decode(hit.token_ids)) for hit in hits]
    if as_json:
        print(json.dumps([{"text": text, **vars(hit)} for hit, text in found]))
        return
    rows = (
        (rank, f"{hit.score:.3f}", ", ".join(map(str, hit.items)), text)
        for rank, (hit, text) in enumerate(found, 1)
    )
    print_table(rows, ("rank", "score", "items", "text"))


def _load(kind: Any, model: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(model, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {model}: {error}") from error
