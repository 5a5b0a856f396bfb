"""Whole searches and scores on the device, through the Triton kernels, against the CPU path."""

import warnings
from functools import cache
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers

from benchmarks.device import DEVICE, ON_GPU, kernel_names, launches_made, without
from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor, score, search
from tests.gpu.support import Check, cpu_path, on_device, waits
from tests.hf.models import HUB, MIXED, PROMPT, TINY, random_ids, subject

COUNTRIES = (Path(__file__).parents[2] / "examples/countries.txt").read_text("utf-8").splitlines()
QUESTION = "One country in South America is"
WIDE_TRIE = Trie.from_sequences(np.random.default_rng(0).integers(4, 300, (200_000, 4)))
OPTIONS = {}, {"renormalize": True}, {"do_sample": True, "seed": 1}

transformers.logging.disable_progress_bar()


@cache
def smollm2_source():
    """Arguments that load SmolLM2, or None. Loading from a silent Hub would retry for minutes."""
    try:
        url = huggingface_hub.hf_hub_url(HUB["smollm"], "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=5)
    except Exception:
        cached = huggingface_hub.try_to_load_from_cache(HUB["smollm"], "model.safetensors")
        return {"local_files_only": True} if isinstance(cached, str) else None
    return {"local_files_only": False}


def on_the_cpu_path(model, function):
    """`function(model)` on the CPU path. The model is then left on the device."""
    with cpu_path():
        result = function(model.cpu())
    model.to(DEVICE)
    return result


class SearchCheck(Check):
    def assert_same_hits(self, found, expected):
        for hits, others in zip(found, expected, strict=True):
            self.assertEqual([hit.token_ids for hit in hits], [hit.token_ids for hit in others])
            scores = ([hit.score for hit in each] for each in (hits, others))
            np.testing.assert_allclose(*scores, atol=1e-3)


class MainJob(SearchCheck):
    """`search` runs the attention kernel, and `generate` with the processor runs the masks."""

    def check(self, model, trie, prompt):
        beams = 32 if ON_GPU else 3

        def searched(model):
            # Looking ahead runs the whole catalog, which takes the interpreter a minute.
            with without("" if ON_GPU else "look_ahead"):
                return search(model, trie, [prompt], num_beams=beams)

        def generated(model):
            ids = torch.tensor([prompt], device=model.device)
            return model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[TrieLogitsProcessor.for_model(model, trie)],
                num_beams=beams,
                num_return_sequences=beams,
                max_new_tokens=trie.max_length + 1,
                pad_token_id=model.generation_config.eos_token_id,
            ).tolist()

        hits, sequences = on_the_cpu_path(model, lambda own: (searched(own), generated(own)))
        with launches_made() as attention:
            self.assert_same_hits(searched(model), hits)
        with launches_made() as masks:
            self.assertEqual(generated(model), sequences)
        # More than the kernels' own checks at first use launch.
        self.assertIn("attend_tree", kernel_names(attention))
        self.assertGreaterEqual(len(attention), model.config.num_hidden_layers)
        self.assertEqual(kernel_names(masks), {"fill_bitmask", "apply_bitmask"})
        self.assertGreater(len(masks), 4)
        self.assertEqual(len(hits[0]), beams)
        return hits[0]

    def test_smollm2_finds_the_cpu_path_s_countries(self):
        if not (source := smollm2_source()):
            self.skipTest("SmolLM2 is not in the Hub's cache, and the Hub is out of reach")
        name = HUB["smollm"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", **source)
        trie = Trie.from_strings(COUNTRIES, tokenizer, prefix=" ", suffix=".")
        best, *_ = self.check(model, trie, tokenizer.encode(QUESTION))
        self.assertIn(best.items[0], "Argentina Bolivia Brazil Chile Colombia Ecuador Peru".split())

    def test_a_random_model_of_smollm2_s_shape_finds_the_cpu_path_s_countries(self):
        if smollm2_source():
            self.skipTest("SmolLM2 itself is at hand")

        def tokens(text):  # One for every four letters.
            data = text.encode()
            return [3 + int.from_bytes(data[n : n + 4]) % 49_139 for n in range(0, len(data), 4)]

        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=49_152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            initializer_range=1 / 24,
        )
        model = transformers.LlamaForCausalLM(config).eval()
        self.check(model, Trie.from_sequences([tokens(c) for c in COUNTRIES]), tokens(QUESTION))


class TinyModels(SearchCheck):
    def test_search_equals_the_cpu_path_s(self):
        trie = Trie.from_sequences(MIXED + random_ids(500, codes=12 if ON_GPU else 2))
        trie = trie.filter(exclude=[1, 10])
        for name in TINY:
            for options in OPTIONS if ON_GPU else OPTIONS[2:]:

                def searched(model, options=options):
                    return search(model, trie, [PROMPT], **options)

                with self.subTest(name, **options):
                    expected = on_the_cpu_path(model := subject(name).model, searched)
                    self.assert_same_hits(searched(model), expected)

    def test_a_search_after_a_long_prompt_equals_the_plain_path_s(self):
        length, width = (1000, 128) if ON_GPU else (140, 2)
        model, trie = subject("tiny-llama").model.to(DEVICE), WIDE_TRIE
        prompts = [np.random.default_rng(n).integers(4, 300, length - n).tolist() for n in (0, 40)]
        for options in (*OPTIONS, {"renormalize": "catalog"}) if ON_GPU else OPTIONS[:1]:
            with self.subTest(**options), without("" if ON_GPU else "look_ahead"):
                with without("tree"), cpu_path():
                    expected = search(model, trie, prompts, num_beams=width, **options)
                with launches_made() as launches:
                    found = search(model, trie, prompts, num_beams=width, **options)
                self.assertIn("attend_tree", kernel_names(launches))
                # Among so many hits, two may be too close for their order to be certain.
                scores = ([[h.score for h in hits] for hits in each] for each in (found, expected))
                np.testing.assert_allclose(*scores, atol=1e-3)

    def test_scores_and_their_gradients_equal_the_cpu_path_s(self):
        def scored(model):
            scores = score(model, Trie.from_sequences(MIXED), [PROMPT, PROMPT[:2]])
            (gradient,) = torch.autograd.grad(scores.sum(), model.get_input_embeddings().weight)
            return scores.cpu(), gradient.cpu()

        for name in TINY:
            expected = on_the_cpu_path(model := subject(name).model, scored)
            torch.testing.assert_close(scored(model), expected, atol=1e-2, rtol=1e-3)

    def test_a_hybrid_s_search_equals_the_plain_path_s(self):
        torch.manual_seed(0)
        config = transformers.Qwen3_5TextConfig(
            vocab_size=300,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            initializer_range=0.2,
            eos_token_id=2,
            pad_token_id=0,
        )
        model = transformers.Qwen3_5ForCausalLM(config).eval()
        model.model.layers[0].linear_attn.A_log.data.fill_(-2)  # So that its state lasts.

        def searched(model):
            return search(model, Trie.from_sequences(MIXED), [PROMPT * 5, [20]], num_beams=3)

        with without("tree"):
            expected = on_the_cpu_path(model, searched)
        with self.assertLogs("gen_plugins.hf", "INFO") as log:
            self.assert_same_hits(searched(model), expected)
        self.assertIn("takes the tree path, and looks ahead", log.output[-1])

    def test_the_processor_never_waits(self):
        ids, scores = on_device([torch.tensor([[9, 50, 61]]), torch.zeros(1, 300)])
        processor = TrieLogitsProcessor(Trie.from_sequences(MIXED), (2, 3), prompt_length=1)
        processor(ids[:, :1], scores)
        with waits("error"):
            steps = [processor(ids[:, :length], scores) for length in (2, 3, 2)]
        allowed = [step[0].isfinite().nonzero().flatten().tolist() for step in steps]
        self.assertEqual(allowed, [[2, 3, 60, 61], [2, 3], [2, 3, 60, 61]])
        self.skip_on_a_cpu("waits")

    def test_a_step_of_a_search_waits_once(self):
        model, trie = subject("tiny-llama").model.to(DEVICE), WIDE_TRIE
        prompts, counts = random_ids(99, length=5)[: 64 if ON_GPU else 1], []
        options = {"num_beams": 32 if ON_GPU else 2, "batch_size": 64}
        search(model, trie, prompts, **options)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            model.register_forward_pre_hook(lambda *_: counts.append(len(caught))),
            waits("warn"),
        ):
            search(model, trie, prompts, **options)
        self.assertEqual(set(np.diff(counts[1:]).tolist()), {int(ON_GPU)})
        self.skip_on_a_cpu("waits")
