"""A vLLM release adds a keyword to every function that we wrap. Each wrapper must pass it on."""

import pytest

from gen_plugins.vllm.compat.hooks import Wraps
from gen_plugins.vllm.compat.ledger import LEDGER
from tests.rig import serve
from tests.vllm.trie.test_start import run_script
from tests.vllm.trie.world import CITIES, call, complete

pytestmark = pytest.mark.engine

OFFLINE = """
    import os, sys
    os.environ["RIG_NEW_KEYWORD"] = sys.argv[3]
    import faults
    faults.install()  # Before any plugin loads.
    del os.environ["RIG_NEW_KEYWORD"]
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import BeamSearchParams
    from tests.rig import llm_options
    settings = {"gen_plugins": {"tries": {"default": sys.argv[2]}}}
    llm = LLM(sys.argv[1], additional_config=settings, **llm_options())
    chat, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=30)
    answers = llm.generate("Hi", params) + llm.chat(chat, params)
    llm.enqueue("Hi", params), llm.enqueue_chat(chat, params)
    print("Answers:", {each.outputs[0].text for each in answers + llm.wait_for_completion()})
    llm.sleep()
    llm.wake_up()
    params = BeamSearchParams(beam_width=1, max_tokens=1)
    params.extra_args = {"trie": "none"}
    llm.beam_search([{"prompt": "Hi"}], params)
    params.extra_args = None
    llm.beam_search([{"prompt": "Hi"}], params)
"""


def test_every_wrapper_passes_an_unknown_keyword_on(world, tmp_path):
    output = run_script(OFFLINE, world.model, world.paths["long"], tmp_path)
    assert f"Answers: {{'{'x' * 18}'}}" in output
    assert "a constrained beam search cannot honour novel" in output
    plugins = "cpu_shim,gen_plugins_trie,gen_plugins_detokenizer,gen_plugins_token_text"
    env = {"RIG_NEW_KEYWORD": str(tmp_path), "VLLM_PLUGINS": plugins}
    flags = *world.flags(), "--guided-decoding-trie-routes", "--enable-scale-out"
    with serve(world.model, *flags, env=env) as server:
        free, chat = {"vllm_xargs": {"trie": "none"}}, [{"role": "user", "content": "Hi"}]
        assert complete(server, logprobs=1)[0].text in CITIES
        assert complete(server, structured_outputs={"choice": ["é"]}, logprobs=1)[0].text == "é"
        assert complete(server, structured_outputs={"regex": "ab"}, stop="b")[0].text == "a"
        assert len(complete(server, use_beam_search=True, n=2, max_tokens=1, **free)) == 2
        response = {"input": "Hi", "max_output_tokens": 2, "top_logprobs": 1}
        tokens = {"token_ids": [5], "sampling_params": {"max_tokens": 1, "logprobs": 1}}
        for path, body in (
            ("/v1/chat/completions", {"messages": chat, "logprobs": True}),
            ("/v1/chat/completions/batch", {"messages": [chat]}),
            ("/v1/responses", response | {"include": ["message.output_text.logprobs"]}),
            ("/v1/chat/completions/render", {"messages": chat}),
            ("/v1/completions/render", {"prompt": "Hi"}),
            ("/v1/responses/render", {"input": "Hi"}),
            ("/inference/v1/generate", tokens | {"output_mode": "text"}),
        ):
            assert call(server, path, body)[0] == 200, path
    targets = {each for part in LEDGER.values() for each in part if isinstance(each, Wraps)}
    # These serve other CPUs than the rig's, or only a GPU.
    absent = "CPUSampler", "GPUModelRunner.capture_model", "LoRAKernelMeta"
    absent += "MLAAttention", "RejectionSampler"  # Their wrappers also wrap what is reached here.
    absent += "SpeechToText", "RealtimeConnection"  # The rig has no model for speech.
    reachable = {
        str(each) for each in targets if each.exists() and not each.path.startswith(absent)
    }
    assert {note.name for note in tmp_path.iterdir()} == reachable
