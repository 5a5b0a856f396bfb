"""`gen-plugins search`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.trie.bonuses import bonuses_of
from gen_plugins.trie.where import from_json

from .batch import Batch
from .output import print_table
from .searcher import Job, Searcher


class Over(StrEnum):
    vocabulary = "vocabulary"
    allowed = "allowed"
    catalog = "catalog"


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def search(
    model: Annotated[str, typer.Argument(help="A model's Hub name or folder.")],
    trie: Annotated[Path, typer.Argument(help="A trie file.")],
    prompt: Annotated[str | None, typer.Argument(help="Or give --input.")] = None,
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
    where: Annotated[
        str | None, typer.Option(help="A filter on attributes.", metavar="JSON")
    ] = None,
    boost: Annotated[
        str | None, typer.Option(help="Bonuses by item id, or an attribute.", metavar="JSON|NAME")
    ] = None,
    max_per_prefix: Annotated[
        tuple[int, int] | None,
        typer.Option(
            help="At most COUNT hits share their first DEPTH tokens.", metavar="DEPTH COUNT"
        ),
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", help="JSON Lines of prompts; - is standard input.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="For --input. Default: standard output.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one.")] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="Default: the model's own, but float32 on a CPU.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of the model, on the Hub.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Rank a trie's items for a prompt or a file of them, with a transformers model."""
    options: dict[str, Any] = {
        "num_beams": num_beams,
        "max_new_tokens": max_new_tokens,
        "length_penalty": length_penalty,
        "renormalize": {Over.vocabulary: False, Over.allowed: True}.get(renormalize, "catalog"),
        "score_eos": score_eos,
        "do_sample": sample,
        "temperature": temperature,
        "seed": seed,
        "max_per_prefix": max_per_prefix,
    }
    SearchOptions(**options)  # Cheap checks come before the slow imports.
    if (prompt is None) == (source is None) or (output and not source):
        raise typer.BadParameter("give either a prompt, or --input with an optional --output")
    catalog = Trie.load(trie).filter(where=None if where is None else from_json(where))
    usual = Job([], catalog, _as_boost(boost))
    bonuses_of(catalog, usual.boost, max_new_tokens)
    batch = None if source is None else Batch(source, output)
    searcher = Searcher(model, revision, catalog, options, device, dtype and dtype.value)
    if batch is not None:
        if failed := batch.run(searcher, usual, chat=chat):
            raise InputError(f"{failed:,} of the lines failed. The others have their hits")
        return
    turn = [{"role": "user", "content": prompt}]
    ids = searcher.encode_chat(turn) if chat else searcher.encode(prompt)
    (hits,) = searcher.search([usual._replace(token_ids=ids)])
    if as_json:
        print(json.dumps(hits))
        return
    rows = (
        (rank, f"{hit['score']:.3f}", ", ".join(map(str, hit["items"])), hit["text"])
        for rank, hit in enumerate(hits, 1)
    )
    print_table(rows, ("rank", "score", "items", "text"))


def _as_boost(text: str | None) -> Any:
    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else text
    except (RecursionError, ValueError) as error:
        raise InputError(f"--boost is not valid JSON: {error!s:.200}") from None
