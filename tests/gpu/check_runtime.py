"""The runtime's paths that only a GPU takes by itself: graphs, and ranking on the device."""

import numpy as np
import torch

from benchmarks.device import (
    DEVICE,
    HALF,
    ON_GPU,
    kernel_names,
    launches_made,
    with_graphs,
    without,
)
from benchmarks.quantized import fp8_inputs
from gen_plugins import Trie
from gen_plugins.hf import search
from gen_plugins.kernels.shortlist import shortlist
from tests.gpu import check_search
from tests.gpu.support import waits
from tests.hf.models import MIXED, PROMPT, random_ids, subject


class Runtime(check_search.SearchCheck):
    def test_graphs_give_the_cpu_path_s_hits_on_other_prompts_and_trees(self):
        cases = [(Trie.from_sequences(MIXED), [PROMPT], 3)]
        if ON_GPU:
            wide = Trie.from_sequences(random_ids(5000, codes=40))
            cases += [(wide, [PROMPT * 30, [20, 21]], width) for width in (3, 20, 100)]

        def searched(model):
            return [search(model, trie, prompts, num_beams=width) for trie, prompts, width in cases]

        model = subject.__wrapped__("tiny-llama").model
        expected = check_search.on_the_cpu_path(model, searched)
        with with_graphs() as replays:
            found = searched(model)
        self.assertGreater(len(replays), len(cases))  # The self-check has one too.
        for own, others in zip(found, expected, strict=True):
            scores = ([hit.score for hits in each for hit in hits] for each in (own, others))
            np.testing.assert_allclose(*scores, atol=1e-3)
        self.skip_on_a_cpu("CUDA graphs")

    def test_ranking_on_the_device_gives_the_host_s_hits(self):
        items = random_ids(30_000, codes=100) + MIXED
        trie = Trie.from_sequences(items, attributes={"lift": np.arange(len(items)) % 3})
        narrowed = trie.filter(where={"lift": {"$lt": 2}}, exclude=range(50))
        beams = 10 if ON_GPU else 2
        for options in (
            {"boost": "lift"},
            {"boost": "lift", "max_per_prefix": (1, 2)},
            {"boost": {100: 9.0}, "score_eos": False, "renormalize": True},
            {"do_sample": True, "seed": 1},
            {"exact": True, "max_nodes": 50_000 if ON_GPU else 20},
        ):

            def searched(model, options=options):
                return search(
                    model, [trie, narrowed], [PROMPT, [20, 21]], num_beams=beams, **options
                )

            with self.subTest(**options), without("" if ON_GPU else "tree"):
                model = subject("tiny-llama").model
                expected = check_search.on_the_cpu_path(model, searched)
                with launches_made() as launches:
                    self.assert_same_hits(searched(model), expected)
                self.assertIn("score_moves", kernel_names(launches))

    def test_a_model_with_fp8_activations_takes_the_tree(self):
        model = subject.__wrapped__("tiny-llama").model.to(DEVICE, HALF)
        with fp8_inputs(model), self.assertLogs("gen_plugins.hf", "INFO") as log:
            (hits,) = search(model, Trie.from_sequences(MIXED), [PROMPT], num_beams=3)
        self.assertIn("takes the tree path, and looks ahead", log.output[-1])
        self.assertEqual(len(hits), 3)

    def test_a_shortlist_for_vllm_s_steps_never_waits(self):
        logits = torch.zeros(1, 300, device=DEVICE)
        with waits("error"):
            places, _ = shortlist(logits, logits[:, 0], [np.arange(9)], [1], 3)
        self.assertEqual(places.tolist(), [[0, 1, 2]])
        self.skip_on_a_cpu("waits")
