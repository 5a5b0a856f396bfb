"""A vLLM plugin that supplies, in PyTorch, the CPU kernels that the CUDA wheel leaves out.

`cpu_kernels.py` has the stand-ins. The rest of vLLM is real, and schedules asynchronously, as on a
GPU. With RIG_LIKE_A_GPU set, the model is also compiled piecewise, and attention is vLLM's own
Triton kernel, in the interpreter.
"""

import os
from contextlib import ExitStack

import cpu_kernels
import faults
import tape
import torch

# Triton's interpreter pays for each tile, and these kernels cut the vocabulary into many.
TILED_KERNELS = frozenset(
    f"_{name}_kernel"
    for name in (
        "apply_grammar_bitmask",
        "gumbel_sample",
        "min_p",
        "penalties",
        "ranks",
        "temperature",
        "topk_log_softmax",
    )
)
_STANDING_IN = ExitStack()  # For the life of the process.


def register():
    kernels = torch.ops._C
    cpu_kernels.install()
    kernels.init_cpu_memory_env = prepare_worker  # Each worker calls it once, and nobody else.
    kernels.gelu_new = None  # GPT-2 needs the name to exist, but never calls it.
    undo_cpu_settings()
    inspect_models_here()
    faults.install()


def inspect_models_here():
    """vLLM starts a process to look at each new architecture, to keep CUDA out of this one."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def undo_cpu_settings():
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    stock = CpuPlatform.check_and_update_config.__func__
    like_a_gpu = os.environ.get("RIG_LIKE_A_GPU")

    def update(cls, config):
        wanted = config.scheduler_config.async_scheduling
        stock(cls, config)
        config.scheduler_config.async_scheduling = wanted
        if like_a_gpu:
            compilation = config.compilation_config
            compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "eager"
            compilation.compile_sizes = []

    CpuPlatform.check_and_update_config = classmethod(update)
    if like_a_gpu:
        backend = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: backend)
        torch.cuda.get_device_capability = lambda *_: (9, 0)


def stand_in_for_graphs():
    """As a replayed CUDA graph does, it pads the batch and reads only the runner's buffers."""
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    initialize = GPUModelRunner.initialize_kv_cache

    def initialize_kv_cache(runner, *args, **kwargs):
        initialize(runner, *args, **kwargs)
        manager, buffers = runner.cudagraph_manager, runner.input_buffers

        def dispatch(requests, tokens, *_, **__):
            return BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, -(-tokens // 16) * 16, None)

        def replay(model, inputs):
            count = get_forward_context().batch_descriptor.num_tokens
            state, held = runner.model_state, {"positions": buffers.positions[:count]}
            if state.rope_state is not None:
                held["positions"] = state.rope_state.get_positions(count)
            if inputs["inputs_embeds"] is None:
                held["input_ids"] = buffers.input_ids[:count]
            else:
                held["inputs_embeds"] = state.encoder_runner.inputs_embeds[:count]
            return model(**inputs | held)

        manager.dispatch, manager.run_pw_graph = dispatch, replay

    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
    warmup._warmup_kernels = lambda *_, **__: None  # Minutes, in the interpreter.


def clean_the_profile_run():
    """It skips attention and reads unset memory, whose NaN only the interpreter would raise on."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    sample = GPUModelRunner._dummy_sampler_run
    GPUModelRunner._dummy_sampler_run = lambda runner, hidden: sample(
        runner, hidden.nan_to_num(0, 0, 0)
    )


def prepare_worker(*_):
    from triton.runtime.interpreter import GridExecutor
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run that kernel.
    cpu_kernels.install_in_worker()
    clean_the_profile_run()
    if os.environ.get("RIG_LIKE_A_GPU"):
        stand_in_for_graphs()
        _STANDING_IN.enter_context(tape.in_place_of_cuda_graphs())
    launch = GridExecutor.__call__

    def launch_untiled(executor, *args, **kwargs):
        if executor.fn.__name__ in TILED_KERNELS:
            arguments = {**dict(zip(executor.arg_names, args, strict=False)), **kwargs}
            kwargs["BLOCK_SIZE"] = 2 ** (arguments["vocab_size"] - 1).bit_length()
            if not callable(executor.grid):
                executor.grid = executor.grid[:1]
            if (tile_maxima := arguments.get("local_max_ptr")) is not None:
                tile_maxima.fill_(-torch.inf)  # Only the first tile will be written.
        return launch(executor, *args, **kwargs)

    GridExecutor.__call__ = launch_untiled
