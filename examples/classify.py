"""Zero-shot classification of banking77's 77 intents, with and without calibration.

A model likes some labels whatever the text is. So each label's mean score over unlabelled texts is
taken off its score. FOLDER holds `train.csv` and `test.csv`. docs/quality.md says where they are.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from gen_plugins import Trie
from gen_plugins.hf import score, search

MODEL, PROMPT = "google/flan-t5-small", "Write a short title for this customer message: {}"


def read(path, most):
    """The prompts and the labels of a random sample of the rows."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    rows = random.Random(0).sample(rows, min(most or len(rows), len(rows)))
    return [PROMPT.format(row["text"].strip()) for row in rows], [row["category"] for row in rows]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--texts", type=int, help="classify only so many")
args = parser.parse_args()
torch.set_grad_enabled(False)
tokenizer, model = (
    AutoTokenizer.from_pretrained(MODEL),
    AutoModelForSeq2SeqLM.from_pretrained(MODEL),
)

labels = sorted(set(read(args.folder / "train.csv", None)[1]))
names = [label.replace("_", " ").rstrip("?").lower() for label in labels]
trie = Trie.from_strings(names, tokenizer, item_ids=labels)
unlabelled, _ = read(args.folder / "train.csv", 100)
bias = score(model, trie, unlabelled, tokenizer=tokenizer).mean(0)

prompts, truth = read(args.folder / "test.csv", args.texts)
logprobs = score(model, trie, prompts, tokenizer=tokenizer, progress=True)
for name, scores in ("As scored", logprobs), ("Calibrated", logprobs - bias):
    sure, best = scores.softmax(1).max(1)
    right = sum(labels[n] == label for n, label in zip(best, truth, strict=True)) / len(truth)
    print(f"{name}: {right:.1%} of {len(truth):,} right, and {sure.mean():.0%} sure")

# A server does the same with a boost, and needs no table of all the labels' scores.
boost, some = dict(zip(labels, (-bias).tolist(), strict=True)), prompts[:20]
hits = search(model, trie, some, tokenizer=tokenizer, boost=boost, num_beams=1, exact=True)
same = sum(hit.items == [labels[n]] for (hit,), n in zip(hits, best, strict=False))
print(f"An exact search with a boost gives the same label for {same} of {len(some)}")
