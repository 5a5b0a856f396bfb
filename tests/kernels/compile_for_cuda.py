"""Compiles the launches that the backend makes, as Triton would for a GPU, and prints the facts.

A script of its own, because a process runs Triton either compiled or interpreted.
"""

import json
import re
import subprocess
import tempfile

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
from gen_plugins.kernels.triton_backend import bitmask_launches, score_launch, trie_launches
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


def scoring_launch(beams, width, dtype, has_all):
    """With totals, columns and keys, or with none of them."""
    floats, integers = torch.empty(beams + 1)[1:], torch.empty(width + 1, dtype=torch.int64)[1:]
    totals, columns, keys = (floats, integers, floats) if has_all else (None, None, None)
    prompts = torch.empty(1, 6 + beams % 11, dtype=torch.int64)
    logits = torch.empty(beams, width, dtype=dtype)
    return score_launch(beams, logits, totals, columns, integers, prompts, floats.double(), keys)


def attention_cases(arch):
    """The usual heads in vLLM's blocks. To save time, the rarer cases get one architecture."""
    for group, size in (3, 64), (2, 128), (4, 256):
        yield f"head of {size}", Variant(CPU, torch.bfloat16, group, size, size, paged=True)
    if arch == 80:  # It has the least shared memory.
        yield "every option", Variant(CPU, torch.float16, 3, 80, 64, False, True, True, True)
        yield "float32", Variant(CPU, torch.float32, 1, 64, 64)
        yield "latent", Variant(CPU, torch.bfloat16, 16, 576, 512, paged=True)
    if arch == 90:
        fp8 = {"cache_dtype": torch.float8_e4m3fn, "scaled": True}
        yield "FP8", Variant(CPU, torch.bfloat16, 2, 128, 128, paged=True, **fp8)


def attention_variants(target):
    """Flat and nested batches of other sizes and depths, after prompts of other lengths."""
    queries, layer, _, out = sample(Variant(CPU, torch.bfloat16, 4, 64, 64, paged=True))
    hashes = set()
    for rows, depth, limit in (1, 1, None), (16, 16, 16), (37, 3, 1), (4096, 2, 8192):
        prompts, paths = np.zeros(rows, int), np.arange(rows)[:, None] + np.arange(depth)
        tree = Tree.of(prompts, np.array([[0, depth]]), paths, prompts + 1, CPU)
        own = layer._replace(window=limit, chunk=limit, table=layer.table[:, :depth].contiguous())
        for each in own, own._replace(new_keys=None, new_values=None):
            for launch in triton_launch.launches(queries, each, tree, out):
                hashes.add(source(launch, target).hash())
    return len(hashes)


def spilled_bytes(kernel):
    """The size of a thread's stack, which holds nothing but the registers that did not fit."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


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
        for dtype in torch.bfloat16, *[torch.float32] * (arch == 90):
            launch = scoring_launch(256, COLUMNS, dtype, False)
            kernel = triton.compile(source(launch, target), target=target)
            compiled.append(
                {
                    "kernel": launch.kernel.__name__,
                    "arch": arch,
                    "is_cubin": kernel.asm["cubin"].startswith(b"\x7fELF"),
                    "spilled": spilled_bytes(kernel),
                    "atomics": len(re.findall(r"\b(?:atom|red)\.", kernel.asm["ptx"])),
                }
            )
        for case, variant in attention_cases(arch):
            (launch,) = triton_launch.launches(*sample(variant))
            kernel = triton.compile(source(launch, target), target=target)
            ptx = kernel.asm["ptx"]
            compiled.append(
                {
                    "kernel": launch.kernel.__name__,
                    "arch": arch,
                    "case": case,
                    "is_cubin": kernel.asm["cubin"].startswith(b"\x7fELF"),
                    "shared": kernel.metadata.shared,
                    "spilled": spilled_bytes(kernel),
                    "narrow_loads": len(re.findall(r"ld\.global\.b16", ptx)),
                    "ordering": re.findall(
                        r"st\.global|ld\.global(?:\.cg)?|bar\.sync|atom\.\S+", ptx
                    ),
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
    cases = (1, 1, False), (10, 16, True), (256, COLUMNS, False), (33, 777, True)
    variants["scoring"] = {
        source(scoring_launch(beams, width, torch.bfloat16, has_all), target).hash()
        for beams, width, has_all in cases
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
