"""Scores every row of a Parquet table on Ray Data, with an engine in each actor.

    python ray_batches.py MODEL catalog.trie users.parquet hits/ --actors 8 --gpus 1

A row has a `prompt`, and may have `exclude`, a list of item ids. It comes out with `items` and
`scores`, best first, or else with an `error`. Every machine must see the paths. Ray does all the
scheduling and retrying.
"""

import argparse
import json
import os
from functools import partial

import pyarrow as pa
import ray

from gen_plugins import GenPluginsError, Trie


class Recommender:
    """One actor. It is given the trie's path, so Ray never copies the catalog."""

    def __init__(self, options):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        if options.engine == "vllm":
            from vllm import LLM

            settings = {"gen_plugins": {"tries": {"items": options.trie}, "reload_interval": 0}}
            llm = LLM(options.model, additional_config=settings, **options.engine_args)
            self.search = partial(search_with_vllm, llm, options.num_beams)
        else:
            from transformers import AutoModelForCausalLM

            model = AutoModelForCausalLM.from_pretrained(options.model, **options.engine_args)
            model.to("cuda" if options.gpus else "cpu")
            trie = Trie.load(options.trie, mmap=True)  # A machine's actors share one copy.
            self.search = partial(search_with_transformers, model, trie, options.num_beams)

    def __call__(self, table):
        results = self.results(table.to_pylist())
        # With the types stated, every file has the same schema, even one with no error or no hit.
        kinds = {"items": pa.list_(pa.string()), "scores": pa.list_(pa.float64())}
        for name, kind in (kinds | {"error": pa.string()}).items():
            table = table.append_column(name, pa.array([each.get(name) for each in results], kind))
        return table

    def results(self, rows):
        """After bad input, each half runs again by itself, so that only the culprits are marked."""
        try:
            if not all(isinstance(row["prompt"], str) and row["prompt"] for row in rows):
                raise ValueError("the prompt must be text, and not empty")
            prompts = self.tokenizer([row["prompt"] for row in rows]).input_ids
            found = self.search(prompts, [row.get("exclude") for row in rows])
        except (GenPluginsError, ValueError) as error:
            if half := len(rows) // 2:
                return self.results(rows[:half]) + self.results(rows[half:])
            return [{"error": str(error)}]
        return [
            {
                "items": [str(item) for hit in hits for item in hit.items],
                "scores": [hit.score for hit in hits for _ in hit.items],
            }
            for hits in found
        ]


def search_with_vllm(llm, num_beams, prompts, excluded):
    from vllm.exceptions import VLLMValidationError

    from gen_plugins.vllm import search

    prompts = [{"prompt_token_ids": each} for each in prompts]
    try:
        return search(llm, "items", prompts, exclude=excluded, num_beams=num_beams)
    except VLLMValidationError as error:  # Such as a prompt that is too long.
        raise ValueError(str(error)) from error


def search_with_transformers(model, trie, num_beams, prompts, excluded):
    from gen_plugins.hf import search

    tries = [trie.filter(exclude=each) for each in excluded]
    return search(model, tries, prompts, num_beams=num_beams)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a Hub name, or an absolute path")
    parser.add_argument("trie", type=os.path.abspath)
    parser.add_argument("input", help="a Parquet file or folder")
    parser.add_argument("output", help="a new folder")
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="vllm")
    parser.add_argument("--engine-args", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--num-beams", "-n", type=int, default=10)
    options = parser.parse_args()

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False)  # Joins the cluster at RAY_ADDRESS, or starts a local one.
    ray.data.read_parquet(options.input).repartition(
        target_num_rows_per_block=options.batch_size  # So that one small file feeds every actor.
    ).map_batches(
        Recommender,
        fn_constructor_args=[options],
        compute=ray.data.ActorPoolStrategy(size=options.actors),
        num_gpus=options.gpus,
        batch_size=options.batch_size,
        batch_format="pyarrow",
    ).write_parquet(options.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
