"""`gen-plugins eval`: how well each width ranks the targets, and what it costs."""

import json
import time
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from gen_plugins.beam.options import MAX_BEAMS, SearchOptions, check_count
from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.tokens import Converter
from gen_plugins.errors import InputError
from gen_plugins.evaluation import evaluate, top_items
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie.trie import record_of

from . import flags
from .engines import Engine, choose_engine
from .jobs import Checkpoint, Job, Jobs
from .lines import Line, Lines, ids_in_cell, run_together
from .output import print_table

EXACT = "exact"  # The name of the search that the others are held against.


def eval_command(
    model: flags.Model,
    trie: flags.TrieFile,
    source: Annotated[
        Path,
        typer.Option("--input", help="A file of prompts and targets; - is standard input."),
    ],
    prompt_column: flags.PromptColumn = "prompt",
    target_column: Annotated[str, typer.Option(help="The column that has the targets.")] = "target",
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
    length_penalty: flags.LengthPenalty = 0.0,
    renormalize: flags.Softmax = flags.Over.vocabulary,
    score_eos: flags.ScoreEos = None,
    where: flags.Where = None,
    boost: flags.Boost = None,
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
    lines = Lines(source, locals())
    every = list(lines)
    if not any("target" in line.fields for line in every):
        lines.ask_for("target", every)
    jobs = Jobs(Checkpoint(model, revision), trie, where, boost, chat=chat)
    _find_targets(every, jobs, source)
    engine = start_engine(jobs)
    evaluation = Evaluation(engine, searches, cutoffs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "max_nodes ended")  # One warning at the end covers all.
        for some in lines.batches(engine.lines_at_once, "Evaluating", every):
            run_together(some, partial(Case.of, jobs), evaluation.add)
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


def _find_targets(lines: list[Line], jobs: Jobs, source: Path) -> None:
    """Turn each line's target into ids, before any search is run for a file that cannot score."""
    targets, found = Targets(jobs), []
    for line in lines:
        if not line.error:
            with line.noting_errors():
                line.fields["target"] = targets.find(line.fields.get("target"))
                found += line.fields["target"].items()
    if found and not any(ids for _, ids in found):
        raise InputError(
            f"no target of {source} is in the catalog. The first is {found[0][0]!r:.80}, and the "
            f"catalog's first id is {next(jobs.catalog.items())[0]!r:.80}. A target is an item's "
            "id, text or tokens: check --target-column, and the trie's --id-column"
        )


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
            f"{row['commonest_top_share']:.1%} {row['commonest_top'] or '':.40}",
            f"{1000 * row['seconds_per_case']:,.1f}",
        )
        for row in results
    )
    header = "k", "search", "recall", "NDCG", "MRR", "exact top k found", "proven"
    print_table(rows, (*header, "commonest top answer", "ms a case"))


class Targets:
    """A target that is no id is spelled as the catalog was, or else is taken as it stands."""

    def __init__(self, jobs: Jobs) -> None:
        self._catalog, self._eos = jobs.catalog, jobs.model.eos_token_ids()
        encoder = None if jobs.tokenizer is None else Encoder(jobs.tokenizer)
        built = record.options if (record := record_of(jobs.catalog)) else Options()
        ways = [built] if built.kind and (encoder or not built.templates) else []
        ways += [replace(built, kind="tokens", template=(), offsets=()), Options(kind="ids")]
        ways += [Options(kind="text", prefix=["", " "])]
        self._converters = [Converter(way, encoder, Account()) for way in ways]

    def find(self, target: Any) -> dict[str, list[str]]:
        """For each of a line's targets, the ids of its items: none if the catalog lacks it."""
        if target in (None, "", []):
            raise InputError("give target: an item's id, text or tokens, or a list of those")
        if not isinstance(target, list):
            ids = self._items(target)
            listed = ids_in_cell(target) if isinstance(target, str) else [target]
            if ids or listed == [target]:
                return {(ids or [str(target)])[0]: ids}
            return self.find(listed)
        # Several numbers are one item's tokens if they spell one, and otherwise a list of ids.
        are_ids = all(
            isinstance(each, str) and not each.isdecimal() and self._is_id(each) for each in target
        )
        if len(target) > 1 and not are_ids and (ids := self._spelled(target)):
            return {ids[0]: ids}
        found = [(each, self._items(each)) for each in target]
        return {(ids or [str(each)])[0]: ids for each, ids in found}

    def _is_id(self, target: Any) -> bool:
        as_ids([target], "target")
        return bool(self._catalog.sequences(target))

    def _items(self, target: Any) -> list[str]:
        if isinstance(target, list):
            return self._spelled(target)
        if type(target) is float and target.is_integer() and abs(target) < 2**53:
            target = int(target)  # pandas makes floats of a column of integers that had a gap.
        text = str(target)
        for name in dict.fromkeys([target, text.strip(), text.strip().removesuffix(".0")]):
            if self._is_id(name):
                return [str(name)]
        return self._spelled(text) or self._spelled(text.strip())

    def _spelled(self, target: Any) -> list[str]:
        """The ids of the items with this text, or with these tokens or codes."""
        forms = [target]
        if isinstance(target, list) and target and target[-1] in self._eos:
            forms.append(target[:-1])
        for converter in self._converters:
            if converter.kind == "ids" and isinstance(target, str) and target.strip().isdecimal():
                continue  # A lone number is an id.
            for tokens in (each for form in forms for each in converter.spellings_of(form)):
                if ids := self._catalog.lookup(tokens):
                    return list(map(str, ids))
        return []


class Case(NamedTuple):
    """A prompt, and the ids of the items that it should get."""

    job: Job
    targets: frozenset[str]
    absent: int  # How many of the targets the catalog lacks.
    hidden: int  # How many more the filters leave out.

    @staticmethod
    def of(jobs: Jobs, line: Line) -> "Case":
        """Text or tokens that several items share stand for the first that the filters show."""
        job, targets, absent, hidden = jobs.of(line.fields), set(), 0, 0
        for name, ids in line.fields["target"].items():
            shown = next((each for each in ids if job.trie.sequences(each)), None)
            targets.add(name if shown is None else shown)
            absent, hidden = absent + (not ids), hidden + bool(ids and shown is None)
        return Case(job, frozenset(targets), absent, hidden)


class Evaluation:
    """The results so far.

    Args:
        searches: The options of each way of searching, by its name.
        cutoffs: The values of k.
    """

    def __init__(
        self, engine: Engine, searches: dict[str, SearchOptions], cutoffs: list[int]
    ) -> None:
        self._engine, self._searches = engine, searches
        self._tallies = {name: {k: Counter[str]() for k in cutoffs} for name in searches}
        self._seconds = dict.fromkeys(searches, 0.0)
        self._tops = {name: Counter[str]() for name in searches}  # The best item of each case.
        self.counts: Counter[str] = Counter()

    def add(self, cases: list[Case]) -> list[None]:
        """Search for the cases in every way. If it raises, nothing is counted.

        So all the ways are always measured on the same cases.
        """
        jobs, found, seconds = [case.job for case in cases], {}, {}
        for name, options in self._searches.items():
            if not self.counts:  # An engine's first search checks the model and compiles kernels.
                self._engine.search(jobs[:1], options)
            self._engine.forget_prompts()
            start = time.perf_counter()
            found[name] = self._engine.search(jobs, options)
            seconds[name] = time.perf_counter() - start
        for name, tallies in self._tallies.items():
            self._seconds[name] += seconds[name]
            self._tops[name].update(top for hits in found[name] for top in top_items(hits, 1))
            for k, sums in tallies.items():
                means = evaluate(found[name], [case.targets for case in cases], k=k)
                sums.update({metric: mean * len(cases) for metric, mean in means.items()})
                for row, hits in enumerate(found[name]):
                    best = top_items(found[EXACT][row], k) if EXACT in found else []
                    sums.update(exact=len(best), found=len({*best} & {*top_items(hits, k)}))
                    sums.update(hits=len(hits[:k]), proven=sum(hit.proven for hit in hits[:k]))
        for case in cases:
            self.counts.update(
                cases=1, targets=len(case.targets), absent=case.absent, hidden=case.hidden
            )
        return [None] * len(cases)

    def results(self) -> list[dict[str, Any]]:
        """A row for each k and each way of searching."""
        rows, cases = [], self.counts["cases"]
        for k in next(iter(self._tallies.values())):
            for name, tallies in self._tallies.items():
                sums, tops = tallies[k], self._tops[name]
                top = max(tops, key=tops.__getitem__, default=None)
                means = {metric: sums[metric] / cases for metric in ("recall", "ndcg", "mrr")}
                shares = {
                    "exact_found": sums["found"] / sums["exact"] if sums["exact"] else None,
                    "proven": sums["proven"] / sums["hits"] if sums["hits"] else None,
                    "commonest_top": top,
                    "commonest_top_share": max(tops.values(), default=0) / cases,
                    "seconds_per_case": self._seconds[name] / cases,
                }
                rows.append({"k": k, "search": name} | means | shares)
        return rows
