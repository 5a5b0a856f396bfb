"""`gen-plugins search`: the hits of one prompt, or a line of hits for each line of prompts."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gen_plugins.beam.request import Request
from gen_plugins.errors import InputError, file_errors

from . import flags
from .engines import choose_engine
from .jobs import Checkpoint, Job, Jobs
from .lines import Lines, run_together
from .output import print_table


def search(
    model: flags.Model,
    trie: flags.TrieFile,
    prompt: Annotated[str | None, typer.Argument(help="Or give --input.")] = None,
    num_beams: Annotated[int, typer.Option("--num-beams", "-n", help="How many hits.")] = 10,
    chat: flags.Chat = False,
    max_new_tokens: flags.MaxNewTokens = None,
    length_penalty: flags.LengthPenalty = 0.0,
    renormalize: flags.Softmax = flags.Over.vocabulary,
    score_eos: flags.ScoreEos = None,
    beam_widths: Annotated[
        str | None,
        typer.Option(help="The beams kept after 1, 2, ... tokens. Default: -n.", metavar="N,N"),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Go on until the hits are provably the best.")
    ] = False,
    max_nodes: flags.MaxNodes = None,
    sample: Annotated[bool, typer.Option("--sample", help="Draw distinct items.")] = False,
    temperature: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    where: flags.Where = None,
    boost: flags.Boost = None,
    max_per_prefix: Annotated[
        tuple[int, int] | None,
        typer.Option(
            help="At most COUNT hits share their first DEPTH tokens.", metavar="DEPTH COUNT"
        ),
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", help="A file of prompts; - is standard input.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="For --input. Default: standard output.")
    ] = None,
    prompt_column: flags.PromptColumn = "prompt",
    format: flags.Format = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    engine_name: flags.Engine = flags.EngineName.transformers,
    engine_args: flags.EngineArgs = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    as_json: flags.AsJson = False,
) -> None:
    """Rank a trie's items for a prompt, or for a file of them."""
    widths = None if beam_widths is None else flags.integers(beam_widths, "--beam-widths")
    read = {"renormalize": renormalize.renormalize, "do_sample": sample, "beam_widths": widths}
    options = replace(Request.of(locals() | read).options, seed=seed)
    if (prompt is None) == (source is None) or (output and not source):
        raise typer.BadParameter("give either a prompt, or --input with an optional --output")
    start_engine = choose_engine(engine_name, engine_args, device, dtype, [options])
    lines = None if source is None else Lines(source, locals())
    if lines and output and not lines.is_piped:
        with file_errors("write", output):
            if output.exists() and output.samefile(lines.path):
                raise InputError(f"the output {output} would overwrite the input")
    jobs = Jobs(Checkpoint(model, revision), trie, where, boost, chat=chat)
    alone = [] if lines else [jobs.of({"prompt": prompt})]
    engine = start_engine(jobs)
    decode = (lambda _: None) if jobs.tokenizer is None else jobs.tokenizer.decode

    def find(some: list[Job]) -> list[list[dict[str, Any]]]:
        return [
            [{"text": decode(hit.token_ids), **vars(hit)} for hit in hits]
            for hits in engine.search(some, options)
        ]

    if lines:
        _search_lines(lines, jobs, find, engine.lines_at_once, output)
    elif as_json:
        print(json.dumps(find(alone)[0]))
    else:
        _print_hits(find(alone)[0])


def _search_lines(
    lines: Lines, jobs: Jobs, find: Callable[[list[Job]], Any], size: int, path: Path | None
) -> None:
    with file_errors("write", path):
        # Standard output is taken now: while a bar is shown, `sys.stdout` leads to the terminal.
        opened = nullcontext(sys.stdout) if path is None else path.open("w", encoding="utf-8")
    with opened as output:
        for some in lines.batches(size, None if output.isatty() else "Searching"):
            run_together(some, lambda line: jobs.of(line.fields), find)
            with file_errors("write", path or "-"):
                for line in some:
                    result = {"error": line.error} if line.error else {"hits": line.result}
                    output.write(json.dumps(line.others | result, default=str) + "\n")
                output.flush()
    if lines.failed:
        raise InputError(f"{lines.failed:,} of the lines failed. The others have their hits")


def _print_hits(hits: list[dict[str, Any]]) -> None:
    rows = []
    for rank, hit in enumerate(hits, 1):
        items, proven = ", ".join(map(str, hit["items"])), "yes" if hit["proven"] else "no"
        rows.append((rank, f"{hit['score']:.3f}", items, hit["text"] or "", proven))
    print_table(rows, ("rank", "score", "items", "text", "proven"))
