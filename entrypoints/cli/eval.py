"""`gen-plugins eval`: how well each width ranks the targets, and what it costs."""

import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from gen_plugins.beam.options import MAX_BEAMS, SearchOptions, check_count
from gen_plugins.errors import InputError

from . import flags
from .engines import choose_engine
from .evaluation import EXACT, Case, Evaluation
from .jobs import Checkpoint, Jobs
from .lines import Lines, each_good, run_together
from .output import print_table


def evaluate(
    model: flags.Model,
    trie: flags.TrieFile,
    source: Annotated[
        Path,
        typer.Option("--input", help="JSON Lines of prompts and targets; - is standard input."),
    ],
    cutoffs: Annotated[
        list[int] | None,
        typer.Option("-k", help="How many items count. Repeat for more. Default: 10."),
    ] = None,
    num_beams: Annotated[
        list[int] | None,
        typer.Option("--num-beams", "-n", help="A width. Repeat for more. Default: the largest k."),
    ] = None,
    beam_widths: Annotated[
        list[str] | None,
        typer.Option(help="A width for each level. Repeat for more.", metavar="N,N"),
    ] = None,
    exact: Annotated[
        bool, typer.Option(help="Run an exact search too, and compare each width with it.")
    ] = True,
    max_nodes: flags.MaxNodes = None,
    chat: flags.Chat = False,
    max_new_tokens: flags.MaxNewTokens = None,
    length_penalty: flags.LengthPenalty = 1.0,
    renormalize: flags.Softmax = flags.Over.vocabulary,
    score_eos: flags.ScoreEos = True,
    where: flags.Where = None,
    boost: flags.Boost = None,
    engine_name: flags.Engine = flags.EngineName.transformers,
    engine_args: flags.EngineArgs = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure recall, NDCG and MRR for each width, beside an exact search."""
    cutoffs = sorted(set(cutoffs or [10]))
    for k in cutoffs:
        check_count("-k", k, high=MAX_BEAMS)
    shared = SearchOptions(
        num_beams=cutoffs[-1],
        max_new_tokens=max_new_tokens,
        length_penalty=length_penalty,
        renormalize=renormalize.renormalize,
        score_eos=score_eos,
    )
    searches = _searches(shared, num_beams or [], beam_widths or [])
    if exact:
        searches[EXACT] = replace(shared, exact=True, max_nodes=max_nodes)
    elif max_nodes is not None:
        raise InputError("--max-nodes limits the exact search, which --no-exact leaves out")
    start_engine = choose_engine(engine_name, engine_args, device, dtype, searches.values())
    lines = Lines(source)
    jobs = Jobs(Checkpoint(model, revision), trie, where, boost, chat=chat)
    engine = start_engine(jobs)
    evaluation = Evaluation(engine, searches, cutoffs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "max_nodes ended")  # One warning at the end covers all.
        for some in lines.batches(engine.lines_at_once, "Evaluating"):
            run_together(evaluation.add, each_good(some, partial(Case.of, jobs)))
    if not (counts := evaluation.counts):
        raise InputError(f"{source} has no line that could be evaluated")
    report = {
        "cases": counts["cases"],
        "failed_lines": lines.failed,
        "targets": counts["targets"],
        "targets_not_in_catalog": counts["absent"],
        "targets_filtered_out": counts["hidden"],
    }
    results = evaluation.results()
    if as_json:
        print(json.dumps(report | {"results": results}))
    else:
        print_table((name.replace("_", " "), f"{count:,}") for name, count in report.items())
        print()
        _print_results(results)
    if exact and results[-1]["proven"] not in (None, 1):
        typer.echo(
            f"warning: {1 - results[-1]['proven']:.1%} of the exact search's hits are not proven. "
            "Either --max-nodes ended it, or they lead by less than the model's rounding",
            err=True,
        )
    if lines.failed:
        raise InputError(f"{lines.failed:,} of the lines failed. The figures are for the others")


def _searches(
    shared: SearchOptions, widths: list[int], schedules: list[str]
) -> dict[str, SearchOptions]:
    """The beam searches to measure, each named by the flag with which `search` would run it."""
    widths = widths or ([] if schedules else [shared.num_beams])
    searches = {f"-n {width}": replace(shared, num_beams=width) for width in widths}
    for text in schedules:
        levels = flags.integers(text, "--beam-widths")
        name = f"--beam-widths {','.join(map(str, levels))}"
        searches[name] = replace(shared, beam_widths=levels)
    return searches


def _print_results(results: list[dict[str, Any]]) -> None:
    rows = (
        (
            row["k"],
            row["search"],
            *(f"{row[name]:.4f}" for name in ("recall", "ndcg", "mrr")),
            *("" if row[n] is None else f"{row[n]:.1%}" for n in ("exact_found", "proven")),
            f"{1000 * row['seconds_per_case']:,.1f}",
        )
        for row in results
    )
    header = "k", "search", "recall", "NDCG", "MRR", "exact top k found", "proven", "ms a case"
    print_table(rows, header)
