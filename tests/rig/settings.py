"""The environment and engine options with which vLLM runs on a CPU."""

import os
import sys
from pathlib import Path

# Holds the shim and a dist-info folder, so that being on the path makes it a vLLM plugin.
SITE = str(Path(__file__).with_name("site"))

SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # Were it unset, vLLM would find no driver and drop Triton.
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Keeps the engine of an `LLM` in this process.
}


def environment():
    """This process's environment, changed for vLLM."""
    variables = {**os.environ, **SETTINGS}
    others = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([SITE, *others]))
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start compiles torch and vLLM.
    return variables


def use_cpu():
    """Prepare this process and its children. Call it before vLLM or Triton is imported."""
    os.environ.update(environment())
    sys.dont_write_bytecode = False
    if SITE not in sys.path:
        sys.path.insert(0, SITE)


def llm_options(**changes):
    """Keyword arguments for `vllm.LLM`. `serve` passes the same ones as flags."""
    return {
        "dtype": "float32",
        "enforce_eager": True,
        "async_scheduling": True,
        "max_model_len": 512,
        "max_num_seqs": 64,
        "block_size": 32,
        "distributed_executor_backend": "uni",
        "compilation_config": {"custom_ops": ["none"]},
        **changes,
    }
