"""As near a GPU as the rig gets: compilation, graphs stood in for, and both Triton attentions."""

import re
import shutil
import time

import pytest
from transformers import AutoModelForCausalLM, Qwen2Config

from gen_plugins import hf
from tests.rig import serve
from tests.vllm.trie.world import CITIES, call

pytestmark = pytest.mark.engine


def test_a_search_gives_the_hits_of_transformers_under_a_sliding_window(world, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    tokens = {"vocab_size": len(world.tokenizer), "eos_token_id": world.tokenizer.eos_token_id}
    twin = AutoModelForCausalLM.from_config(Qwen2Config(**sizes, **window, **tokens)).eval()
    twin.save_pretrained(tmp_path)
    with serve(
        tmp_path,
        "--guided-decoding-trie-path",
        f"million={world.paths['million']}",
        f"late={(late := shutil.copy(world.paths['wide'], tmp_path))}",
        "--guided-decoding-trie-routes",
        env={"RIG_LIKE_A_GPU": "1", "GEN_PLUGINS_ENABLE": "graphs"},
        tokenizer=world.model,
        enforce_eager=False,
        block_size=16,
        max_num_seqs=8,
        max_model_len=128,
        max_num_batched_tokens=32,
        num_gpu_blocks_override=100,
        additional_config={"gen_plugins": {"beams": "worker", "attention": "triton"}},
    ) as server:
        (line,) = re.findall("Beam searches run .*", server.log)
        assert re.search(
            "Triton attention, graphs of up to 32 tokens and room for .* tokens$", line
        )
        assert "torch.compile" in server.log
        prompts = [list(range(10, 15)), list(range(10, 47))]
        # Our graph serves the IDs. The cities come too late to have one, and take vLLM's.
        shutil.copy(world.paths["default"], late)
        while call(server, "/v1/tries")[1]["data"][0]["items"] != len(CITIES):
            time.sleep(0.2)
        for served, name, width in ("million", "million", 20), ("late", "default", 3):
            body = {"prompts": prompts, "trie": served, "num_beams": width}
            _, reply = call(server, "/v1/trie/search", body)
            expected = hf.search(twin, world.tries[name], prompts, num_beams=width)
            for result, hits in zip(reply["results"], expected, strict=True):
                assert [hit["items"] for hit in result["hits"]] == [hit.items for hit in hits]
                scores = [hit["logprob"] for hit in result["hits"]]
                assert scores == pytest.approx([hit.logprob for hit in hits], abs=1e-3)
