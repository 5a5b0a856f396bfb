"""Runs the official vLLM wheel, which is a CUDA build, on a CPU and on loopback only.

The API server, scheduler, model runner and sampler are real, with their Triton kernels in
Triton's interpreter. `site/cpu_shim.py` stands in for attention. Request times mean nothing.

    use_cpu()                                  # before the first import of vLLM or Triton
    llm = LLM(model, **llm_options())
    with serve(model, "--some-flag") as server:
        server.client.completions.create(model=server.model, prompt="Hello")
"""

from tests.rig.models import tiny_llama
from tests.rig.server import Server, ServerExited, serve
from tests.rig.settings import llm_options, use_cpu

__all__ = ["Server", "ServerExited", "llm_options", "serve", "tiny_llama", "use_cpu"]
