"""Recall against time on Amazon Beauty, with the README's chart of it.

It needs BEAUTY and BEAUTY_WEIGHTS, as `short_prompts` describes them.
"""

import os
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.timing import Table, duration, show
from benchmarks.workloads import allowed_tokens_fn, dict_trie
from examples import recommender
from gen_plugins import Trie, evaluate

CHART = Path(__file__).parents[1] / "docs/recall.svg"
FREE, STOCK = "Stock beams, unconstrained", "Stock beams with `prefix_allowed_tokens_fn`"
OURS, EXACT = "Our beams", "Our exact search"
STYLES = {FREE: ("#8a8f98", "s"), STOCK: ("#c2620a", "s"), OURS: ("#1f6fd0", "o")}
STYLES[EXACT] = ("#0c8a55", "D")
USERS_A_TURN = 2000


def contenders(ids):
    """`{(name, beams): function}`. Each gives 10 items or more that the user has not seen."""
    allowed = partial(allowed_tokens_fn, dict_trie(ids.tolist()), eos=0)
    stock, ours = recommender.stock_beams, recommender.constrained
    return {
        (FREE, 10): stock,
        **{(STOCK, n): partial(stock, num_beams=n, allowed=allowed) for n in (10, 20)},
        **{(OURS, n): partial(ours, num_beams=n) for n in (10, 20, 50)},
        (EXACT, ""): partial(ours, exact=True),
    }


def draw(points, users):
    figure = Figure((7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (color, marker) in STYLES.items():
        own = [
            (beams, 1000 * took, recall) for way, beams, took, recall, _ in points if way == name
        ]
        _, *line = zip(*own, strict=True)
        axes.plot(*line, color=color, marker=marker, label=name.replace("`", ""))
        offset, side = ((-7, -4), "right") if name == FREE else ((6, -12), "left")
        for beams, *place in own:
            text = f"{beams} beams" if beams else "exact"
            axes.annotate(text, place, offset, "data", "offset points", ha=side, color=color)
    axes.set(xlabel="Milliseconds a user, on one CPU thread", ylabel="Recall@10")
    axes.set_title(f"Amazon Beauty, {users:,} users, one model", loc="left")
    axes.margins(0.16, 0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.hashsalt": ""}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def run():
    if not (weights := os.environ.get("BEAUTY_WEIGHTS")):
        return
    torch.set_grad_enabled(False)
    users, ids = recommender.read(Path(os.environ["BEAUTY"]))
    recommender.load_model(model := recommender.new_model(len(ids)), weights)
    catalog, ways = Trie.from_sequences(ids), contenders(ids)
    hits, seconds = defaultdict(list), defaultdict(float)
    for first in range(0, len(users), USERS_A_TURN):
        histories = [seen[:-1] for seen in users[first : first + USERS_A_TURN]]
        prompts = recommender.prompts_of(histories, ids)
        for way, recommend in ways.items():
            start = time.process_time()
            found = recommend(model, catalog, histories, prompts)
            seconds[way] += time.process_time() - start
            hits[way] += [own[:10] for own in found]
    found = {way: evaluate(hits[way], [seen[-1] for seen in users], k=10) for way in ways}
    points = [
        (*way, seconds[way] / len(users), own["recall"], own["ndcg"]) for way, own in found.items()
    ]
    draw(points, len(users))
    yield Table(
        "Recall against time",
        f"The model that `examples/recommender.py` trains, for all {len(users):,} users of Amazon "
        "Beauty. Stock beams run 32 users of one length at a time, and items already seen are "
        "dropped afterwards. Ours exclude them in the search. Time is CPU time.",
        ["", "Beams", "Time a user", "Recall@10", "NDCG@10"],
        [
            [way, n, duration(t), f"{recall:.4f}", f"{ndcg:.4f}"]
            for way, n, t, recall, ndcg in points
        ],
    )


if __name__ == "__main__":
    show(run())
