"""Tiny random models of many families, and an engine for one at a time."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models
from vllm import LLM

from benchmarks.waits import noting_waits
from gen_plugins import Trie, hf
from gen_plugins.vllm import search, wire
from gen_plugins.vllm.wire import SEARCHES
from gen_plugins.vllm.worker.tree_layer import TreeMetadata
from tests.oracles import assert_hits
from tests.rig import llm_options

VOCABULARY, EOS, WIDTH = 128, 2, 6
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"eos_token_id": EOS, "pad_token_id": 0, "bos_token_id": 1, "initializer_range": 0.2}
SMALL |= {"max_position_embeddings": 512}
BOTH = ["linear_attention", "full_attention"]
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": BOTH}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
START, END, IMAGE, VIDEO = range(VOCABULARY - 4, VOCABULARY)
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"

_rng = np.random.default_rng(0)
TRIES = {
    # So wide at each level that a search runs a level at a time, and no node in vain.
    "ids": Trie.from_sequences(_rng.integers(10, 26, (60_000, 4))),
    # So small that one pass runs all of it. Its paths are longer than a convolution.
    "few": Trie.from_sequences([_rng.integers(10, 13, n).tolist() for n in (1, 2, 3, 5, 7, 7)]),
}
# Shorter than a convolution, just short of a block and a chunk, one block, and a token past two.
PROMPTS = [_rng.integers(30, 100, n).tolist() for n in (1, 2, 30, 32, 65)]


def tokenizer_with(*special):
    """A character's id is its code, and the special tokens take the last ids."""
    names = ["<pad>", "<bos>", "<eos>", *(chr(n) for n in range(3, VOCABULARY - len(special)))]
    backend = Tokenizer(models.BPE({name: n for n, name in enumerate([*names, *special])}, []))
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>"
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def saved(folder, kind, auto=transformers.AutoModelForCausalLM, sizes=SMALL, **settings):
    """A random model of transformers, which is also saved in the folder."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith(("sinks", "bias", ".D")):  # They start as constants.
            weight.data.normal_(std=0.5)
        elif name.endswith("A_log"):  # So that a state lasts for many tokens.
            weight.data.uniform_(-4, -1)
    model.save_pretrained(folder, save_original_format=kind != "olmo_hybrid")
    tokenizer_with().save_pretrained(folder)
    return model


def saved_with_vision(folder, kind, deepstack, **settings):
    """A model with M-RoPE, and its processor. An image has a token for each 8 by 8 pixels."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    vision |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 16}
    sizes = {"vision_start_token_id": START, "vision_end_token_id": END, "eos_token_id": 2}
    sizes |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    sizes |= {"text_config": SMALL | settings | {"rope_parameters": rope}}
    sizes |= {"vision_config": vision | {"deepstack_visual_indexes": deepstack}}
    model = saved(folder, kind, transformers.AutoModelForImageTextToText, sizes)
    names = "vision_start", "vision_end", "image_pad", "video_pad"
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer_with(*(f"<|{name}|>" for name in names)),
        transformers.Qwen3VLVideoProcessor(**patches),
    )
    processor.save_pretrained(folder)
    return model, processor


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@dataclass
class Engine:
    llm: LLM

    @property
    def worker(self):
        return self.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker

    @property
    def runner(self):
        return self.worker.model_runner

    @property
    def model(self):
        return SEARCHES.get(self.runner).model

    def search(self, trie, prompts, **options):
        """The hits, the kind of each request, and how many nodes each call of the model ran."""
        prompts = [{"prompt_token_ids": own} if isinstance(own, list) else own for own in prompts]
        searches = SEARCHES.get(self.runner)
        model = type(searches.model) if searches else type("NoModel", (), {"hidden": None})
        with (
            patch.object(wire, "attach", wraps=wire.attach) as attach,
            patch.object(model, "hidden", autospec=bool(searches), side_effect=model.hidden) as run,
        ):
            found = search(self.llm, trie, prompts, num_beams=WIDTH, **options)
        sent = [type(call.args[1]) for call in attach.call_args_list]
        return found, sent, [call.args[1].nodes.size for call in run.call_args_list]

    def assert_shares_prompts(self, expected, prompts=PROMPTS, tolerance=1e-3):
        """Each search is one request, runs few tokens, and finds `expected(trie, **options)`."""
        for name, options in ("ids", {}), ("few", {}), ("ids", {"renormalize": "catalog"}):
            options |= {"score_eos": name == "few"}
            with never_waiting() if name == "few" else nullcontext():
                found, sent, passes = self.search(name, prompts, **options)
            assert_same(found, expected(TRIES[name], num_beams=WIDTH, **options), tolerance)
            assert sent == [wire.Search] * len(prompts)
            nodes = {tuple(hit.token_ids[:n]) for hit in found[0] for n in range(1, 9)}
            least = len(nodes) if name == "few" else 3 * WIDTH
            assert 0 < sum(passes) <= 1.1 * least * len(prompts)


@contextmanager
def never_waiting():
    """No stand-in of a layer may do what would wait for a GPU."""
    waits, fill = [], TreeMetadata.fill

    def watched(*args):
        with noting_waits(waits.append):
            return fill(*args)

    with patch.object(TreeMetadata, "fill", watched):
        yield
    assert not waits


def assert_same(found, expected, tolerance=1e-3):
    for hits, own in zip(found, expected, strict=True):
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in own], tolerance)


def hits_of(model, prompts=PROMPTS):
    """The oracle for `assert_shares_prompts`: transformers, with each prompt alone."""
    return lambda trie, **options: [hf.search(model, trie, [own], **options)[0] for own in prompts]


@contextmanager
def engine_for(folder, beams="worker", attention="auto", **options):
    paths = {name: str(folder / f"{name}.trie") for name in TRIES}
    for name, trie in TRIES.items():
        trie.save(paths[name])
    settings = {"tries": paths, "beams": beams, "attention": attention, "search_tokens": 512}
    small = {"max_model_len": 160, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    small |= {"num_gpu_blocks_override": 96, "kernel_config": {"enable_jit_warmup": False}}
    options = llm_options(**small | options)
    engine = Engine(LLM(str(folder), additional_config={"gen_plugins": settings}, **options))
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
        del engine.llm
        gc.collect()
