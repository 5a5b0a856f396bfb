"""Compiles the launches that the backend makes, as Triton would for a GPU, and prints the facts.

A script of its own, because a process runs Triton either compiled or interpreted.
"""

import json
import re

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from gen_plugins import Trie
from gen_plugins.kernels.attention import triton_launch
from gen_plugins.kernels.attention.choice import Variant, sample
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.kernels.triton_backend import bitmask_launches, trie_launches
from gen_plugins.trie.trie import contents_of

COLUMNS, CPU = 151_936, torch.device("cpu")


def launches(batch, step, items, dtype, indexed):
    logits = torch.empty(batch, COLUMNS, dtype=dtype)
    rows = torch.arange(batch + 1)[1:] if indexed else None
    trie = Trie.from_sequences([[n, 1] for n in range(items)]).filter(exclude=range(1, items, 2))
    tokens = torch.zeros(batch, 2 * step, dtype=torch.int64)[:, step:]
    lengths, eos = torch.zeros(batch, dtype=torch.int64), tuple(range(900, 901 + step))
    yield from trie_launches(logits, contents_of(trie).nodes, tokens, lengths, eos, rows)
    yield from bitmask_launches(logits, torch.empty(batch, COLUMNS // 32, dtype=torch.int32), rows)


def attention_launches():
    """The usual model in vLLM, one with every option, and the largest heads."""
    for variant in (
        Variant(CPU, torch.bfloat16, 4, 128, 128, paged=True),
        Variant(CPU, torch.float16, 3, 80, 64, False, True, True, True),
        Variant(CPU, torch.bfloat16, 1, 256, 256),
        Variant(CPU, torch.float32, 1, 64, 64),
    ):
        yield from triton_launch.launches(*sample(variant))


def attention_variants(target):
    """Passes of other sizes and depths, after prompts of other lengths."""
    queries, layer, _, out = sample(Variant(CPU, torch.bfloat16, 4, 64, 64, paged=True))
    hashes = set()
    for rows, depth, window in (1, 1, None), (16, 16, 16), (37, 3, 1):
        prompts, paths = np.zeros(rows, int), np.zeros((rows, depth), int)
        tree = Tree.of(prompts, np.array([[0, depth]]), paths, prompts + 1, CPU)
        own = layer._replace(window=window, table=layer.table[:, :depth].contiguous())
        (launch,) = triton_launch.launches(queries[:rows], own, tree, out[:rows])
        hashes.add(source(launch, target).hash())
    return len(hashes)


def source(launch, target):
    """Specialised by Triton's own code, exactly as a launch is."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*launch.arguments)
    _, signature, constants, attributes = kernel._pack_args(
        backend, {}, bound, specialization, options
    )
    return ASTSource(kernel, signature, constants, attributes)


def main():
    compiled = []
    for arch in (80, 90, 100):
        target = GPUTarget("cuda", arch, 32)
        for dtype, indexed in ((torch.float32, False), (torch.bfloat16, True)):
            for launch in launches(128, 2, 5, dtype, indexed):
                asm = triton.compile(source(launch, target), target=target).asm
                compiled.append(
                    {
                        "kernel": launch.kernel.__name__,
                        "arch": arch,
                        "is_cubin": asm["cubin"].startswith(b"\x7fELF"),
                        "wide_stores": len(re.findall(r"st\.global\.v[48]\.b32", asm["ptx"])),
                        "loads": sorted(set(re.findall(r"tt\.load.*!tt\.ptr<(\w+)>", asm["ttir"]))),
                        "half": dtype != torch.float32,
                    }
                )
        for launch in attention_launches():
            kernel = triton.compile(
                source(launch, target), target=target, options=dict(launch.options)
            )
            compiled.append(
                {
                    "kernel": launch.kernel.__name__,
                    "arch": arch,
                    "is_cubin": kernel.asm["cubin"].startswith(b"\x7fELF"),
                    "shared": kernel.metadata.shared,
                }
            )
    shapes = [(1, 0, 1), (2, 1, 2), (16, 16, 16), (17, 3, 33), (128, 4, 64)]
    variants = {
        indexed: {
            source(launch, target).hash()
            for shape in shapes
            for launch in launches(*shape, torch.float32, indexed)
        }
        for indexed in (False, True)
    }
    print(
        json.dumps(
            {
                "compiled": compiled,
                "variants": [*map(len, variants.values()), attention_variants(target)],
            }
        )
    )


if __name__ == "__main__":
    main()
