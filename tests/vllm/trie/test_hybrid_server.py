"""Images on the search route, on a hybrid with M-RoPE that runs as near a GPU as the rig gets."""

import base64
import io
import re

import pytest

from gen_plugins import hf
from tests.rig import serve
from tests.vllm.trie.families import DELTA, PICTURE, TRIES, noise, saved_with_vision
from tests.vllm.trie.world import call, wait_until_idle

pytestmark = pytest.mark.engine

TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    f"{{{{ '{PICTURE}' if part['type'] == 'image' else part['text'] }}}}"
    "{% endfor %}{% endfor %}"
)


def test_an_image_in_messages_gives_the_hits_of_transformers(tmp_path):
    twin, processor = saved_with_vision(tmp_path, "qwen3_5", [], **DELTA)
    TRIES["ids"].save(tmp_path / "ids.trie")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    image, file = noise(24, 32), io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a"}]
    with serve(
        tmp_path,
        "--guided-decoding-trie-path",
        tmp_path / "ids.trie",
        "--guided-decoding-trie-routes",
        env={"RIG_LIKE_A_GPU": "1", "GEN_PLUGINS_ENABLE": "graphs"},
        enforce_eager=False,
        block_size=16,
        max_num_seqs=4,
        max_model_len=96,
        max_num_batched_tokens=96,
        num_gpu_blocks_override=40,
        limit_mm_per_prompt={"image": 1, "video": 0},
        additional_config={"gen_plugins": {"beams": "worker", "attention": "triton"}},
    ) as server:
        # No graph of ours holds a recurrence, and nothing else has failed its check.
        (line,) = re.findall("Beam searches run .*", server.log)
        assert re.search("worker, with Triton attention and room for .* tokens$", line)
        assert "torch.compile" in server.log
        body = {"messages": [{"role": "user", "content": content}], "num_beams": 6}
        status, reply = call(server, "/v1/trie/search", body)
        assert status == 200, reply
        assert wait_until_idle(server) == 1
    inputs = processor(text=[f"{PICTURE}a"], images=[image], return_tensors="pt")
    (expected,) = hf.search(twin, TRIES["ids"], **inputs, num_beams=6)
    assert [hit["items"] for hit in reply["hits"]] == [hit.items for hit in expected]
    found = [hit["logprob"] for hit in reply["hits"]]
    assert found == pytest.approx([hit.logprob for hit in expected], abs=1e-3)
