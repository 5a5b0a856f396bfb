"""The Triton kernels on the device, against the CPU's masks and the torch twin's attention."""

import itertools

import numpy as np
import torch

from benchmarks.device import DEVICE, HALF, ON_GPU, kernel_names, launches_made, replayed
from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits, token_logprobs
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.choice import FP8, Variant, attend, checked, triton_attend
from gen_plugins.kernels.attention.inputs import Layer, Tree, TreeShape, pack
from tests.gpu.support import Check, on_device, waits

ITEMS = np.random.default_rng(0).integers(4, [8990, 8, 8], (20_000, 3))
TRIE = Trie.from_sequences([*ITEMS.tolist(), *ITEMS[::3, :2].tolist()]).filter(
    exclude=range(0, 99, 2)
)
EOS = (2, 3)


def batch(seed, dtype=torch.float32, columns=9008):
    """Rows at every depth, some on filtered items, and half of the logits already -inf."""
    torch.manual_seed(seed)
    rows = 64 if ON_GPU else 4
    logits = torch.randn(rows, columns).to(dtype)
    logits[logits < 0] = -torch.inf
    return logits, torch.from_numpy(ITEMS[seed : seed + rows]), torch.randperm(rows) % 4


def masked_on_the_host(logits, tokens, lengths):
    mask_logits(logits, TRIE, tokens, lengths, EOS, backend="cpu")
    return logits


class Masks(Check):
    def test_both_kernels_equal_the_cpu_s(self):
        for seed, dtype in enumerate([torch.float32, torch.float16, torch.bfloat16]):
            for backend, columns in ("triton", 9008), ("triton", 9001), ("torch", 9001):
                with self.subTest(dtype=dtype, backend=backend, columns=columns):
                    expected, *history = inputs = batch(seed, dtype, columns)
                    logits, *sent = on_device(inputs)
                    words = torch.randint(-(2**31), 2**31, (len(logits), 270), dtype=torch.int32)
                    words[:, 128:256] = 0
                    apply_bitmask(expected, words, rows=[3, 1], backend="cpu")
                    apply_bitmask(logits, words.to(DEVICE), rows=[3, 1], backend=backend)
                    self.assertTrue(torch.equal(logits.cpu(), expected))
                    mask_logits(logits, TRIE, *sent, EOS, backend=backend)
                    masked_on_the_host(expected, *history)
                    self.assertTrue(torch.equal(logits.cpu(), expected))

    def test_triton_is_the_default(self):
        logits, tokens, lengths = on_device(batch(0))
        mask_logits(logits, TRIE, tokens, lengths, EOS)  # Checks the kernels first.
        with launches_made() as launches:
            mask_logits(logits, TRIE, tokens, lengths, EOS)
        self.assertEqual(kernel_names(launches), {"fill_bitmask", "apply_bitmask"})

    def test_masking_never_waits(self):
        for backend in "triton", "torch":
            logits, tokens, lengths = on_device(batch(0))
            bitmask = torch.full((len(logits), 282), -1, dtype=torch.int32, device=DEVICE)
            rows = torch.arange(4, device=DEVICE)
            for target, mode in (logits.clone(), "default"), (logits, "error"):  # First uploads.
                with waits(mode):
                    mask_logits(target, TRIE, tokens, lengths, EOS, backend=backend)
                    apply_bitmask(target, bitmask, rows=rows, backend=backend)
            self.assertTrue(torch.equal(logits.cpu(), masked_on_the_host(*batch(0))))
        self.skip_on_a_cpu("waits")

    def test_token_logprobs_never_waits(self):
        tokens, lengths = torch.from_numpy(ITEMS[100:164]), torch.arange(64) % 4
        expected = token_logprobs(logits := torch.randn(64, 3, 9008), TRIE, tokens, lengths, EOS)
        logits, *history = on_device([logits, tokens, lengths])
        token_logprobs(logits, TRIE, *history, EOS)  # Uploads the trie.
        with waits("error"):
            found = token_logprobs(logits, TRIE, *history, EOS)
        torch.testing.assert_close(found.cpu(), expected)
        self.skip_on_a_cpu("waits")

    def test_a_graph_follows_new_tokens(self):
        logits, tokens, lengths = inputs = on_device(batch(0))
        replay = replayed(lambda: mask_logits(logits, TRIE, tokens, lengths, EOS))
        for seed in 1, 2:
            for target, source in zip(inputs, batch(seed), strict=True):
                target.copy_(source)
            replay()
            self.assertTrue(torch.equal(logits.cpu(), masked_on_the_host(*batch(seed))))
        self.skip_on_a_cpu("CUDA graphs")


# Rows, key heads and head size, and the length of the longest prompt.
ROWS, KEY_HEADS, SIZE, LENGTH = (96, 8, 128, 5008) if ON_GPU else (8, 1, 16, 272)


def noise(*shape):
    return torch.randn(shape, device=DEVICE).to(HALF)


def attention_inputs():
    """Queries, a paged layer with two prompts, and `out`. The queries pick out a few keys."""
    torch.manual_seed(0)
    layer = Layer(
        *noise(2, LENGTH // 8, KEY_HEADS, 16, SIZE),
        *noise(2, KEY_HEADS, 2 * ROWS, SIZE),
        scale=3 * SIZE**-0.5,
        table=torch.randperm(LENGTH // 8, device=DEVICE).int().view(2, -1),
        new_keys=noise(ROWS, KEY_HEADS, SIZE),
        new_values=noise(ROWS, KEY_HEADS, SIZE),
    )
    return noise(ROWS, 2 * KEY_HEADS, SIZE), layer, noise(ROWS, 2 * KEY_HEADS, SIZE)


def nodes(seed, rows, is_nested):
    """The arguments of `pack`, for nodes at depth 3. A nested batch has ancestors of its own."""
    rng = np.random.default_rng(seed)
    ancestors = rng.integers(0, ROWS + rows * is_nested, (rows, 2))
    paths = np.column_stack([ancestors, ROWS + rng.permutation(rows)])
    ranges = np.array([[0, LENGTH - seed], [seed, LENGTH // (seed + 2)]])
    return np.sort(rng.integers(0, 2, rows)), ranges, paths, np.full(rows, 3)


class Attention(Check):
    def assert_passes_its_check(self, variant):
        with self.subTest(str(variant)):
            self.assertIs(checked(variant), triton_attend())

    def test_each_size_and_option_equals_the_twin(self):
        sizes = [(2, 128), (3, 64), (1, 80), (8, 256)] if ON_GPU else [(2, 16)]
        for (group, size), paged in itertools.product(sizes, (False, True)):
            self.assert_passes_its_check(
                Variant(DEVICE, torch.float16, group, size, size, paged, *[not paged] * 3)
            )
        self.assert_passes_its_check(Variant(DEVICE, torch.float32, 3, 64, 64))
        self.assert_passes_its_check(Variant(DEVICE, HALF, 16 if ON_GPU else 1, 576, 512, True))

    def test_bfloat16_equals_the_twin(self):
        self.skip_on_a_cpu("bfloat16 in Triton")
        for size, paged in itertools.product((64, 128, 256), (False, True)):
            self.assert_passes_its_check(Variant(DEVICE, torch.bfloat16, 2, size, size, paged))

    def test_an_fp8_cache_equals_the_twin(self):
        has_e4m3 = not ON_GPU or torch.cuda.get_device_capability(DEVICE) >= (8, 9)
        for dtype in FP8 if has_e4m3 else [torch.float8_e5m2]:
            variant = Variant(DEVICE, HALF, 2, SIZE, SIZE, True, cache_dtype=dtype, scaled=True)
            self.assert_passes_its_check(variant)

    def test_the_order_of_programs_never_changes_a_bit(self):
        # Two sets of inputs take turns, so a split that is read too early has the other's sums.
        (queries, layer, out), tree = attention_inputs(), Tree.of(*nodes(0, ROWS, False), DEVICE)
        other = layer._replace(new_keys=-layer.new_keys, new_values=-layer.new_values)
        turns, firsts = [(queries, layer), (-queries, other)], []
        for inputs in turns:
            attend(*inputs, tree, out)
            firsts.append(out.clone())
        differences = torch.zeros((), dtype=torch.long, device=DEVICE)
        with waits("error"):
            for turn in range(5000 if ON_GPU else 1):
                attend(*turns[turn % 2], tree, out)
                differences += (out != firsts[turn % 2]).sum()
        self.assertEqual(int(differences), 0)
        self.skip_on_a_cpu("programs that run at once")

    def test_a_graph_follows_new_prompts_and_trees(self):
        for is_nested in False, True:
            (queries, layer, out), shape = (
                attention_inputs(),
                TreeShape.padded(ROWS, 3, 2, is_nested),
            )
            buffer = torch.from_numpy(pack(shape, *nodes(0, 0, False))).to(DEVICE)
            inputs = queries, layer, Tree.over(buffer, shape, []), out
            replay = replayed(lambda inputs=inputs: attend(*inputs))
            twin = layer._replace(
                node_keys=layer.node_keys.clone(), node_values=layer.node_values.clone()
            )
            for seed, rows in enumerate([ROWS, 3, ROWS // 2]):
                arrays, expected = nodes(seed, rows, is_nested), torch.zeros_like(out)
                buffer.copy_(torch.from_numpy(pack(shape, *arrays)))
                replay()
                torch_twin.attend(queries, twin, Tree.of(*arrays, DEVICE), expected)
                torch.testing.assert_close(out, expected, atol=0.04, rtol=0.04)
                torch.testing.assert_close(layer[2:4], twin[2:4], atol=0, rtol=0)
        self.skip_on_a_cpu("CUDA graphs")
