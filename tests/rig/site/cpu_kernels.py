"""Slow, plain stand-ins for the kernels that vLLM's CUDA wheel lacks on a CPU.

They share no code with the package. The recurrences go one token at a time, on vLLM's own states.
"""

from functools import partial
from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu, softplus

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def install():
    kernels = torch.ops._C
    kernels.cpu_attn_reshape_and_cache = store
    kernels.cpu_attention_with_kv_cache = attend
    kernels.get_scheduler_metadata = lambda *_: None
    kernels.mla_decode_kvcache = attend_to_latents
    kernels.causal_conv1d_update_cpu_vec = convolve_one
    kernels.mamba_chunk_scan_fwd_cpu = scan
    kernels.selective_state_update_cpu = scan_one
    kernels.prepack_moe_weight = lambda weight, packed, _: packed.copy_(weight)
    kernels.cpu_fused_moe = mix_experts


def install_in_worker():
    """The part that must import vLLM's layers."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta
    from vllm.model_executor.layers.mamba.ops import ssd_combined
    from vllm.model_executor.layers.mamba.ops.cpu import mamba_ssm
    from vllm.v1.attention.backends import cpu_attn

    whole = mamba_ssm._mamba_chunk_scan_combined_fwd_cpu
    ssd_combined._mamba_chunk_scan_combined_fwd = partial(scan_in_chunks, whole)

    # The stand-ins take an FP8 cache on any CPU.
    cpu_attn._get_attn_isa = lambda *_: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
    # A gated delta rule takes the way that it takes on CUDA, as far as its kernels.
    delta.current_platform = NoCpu(delta.current_platform)
    delta.QwenGatedDeltaNetAttention._forward_core = gated_delta


class NoCpu:
    def __init__(self, platform):
        self.platform = platform

    def is_cpu(self):
        return False

    def __getattr__(self, name):
        return getattr(self.platform, name)


def store(keys, values, key_cache, value_cache, slots, _, key_scale, value_scale, kind):
    """Write [token, head, dim] into caches of [block, head, place, dim]. Padding has slot -1."""
    slots = slots[: len(keys)]
    real = slots >= 0
    blocks, places = slots[real] // key_cache.size(2), slots[real] % key_cache.size(2)
    for cache, fresh, scale in (key_cache, keys, key_scale), (value_cache, values, value_scale):
        if kind in FP8:
            most = torch.finfo(FP8[kind]).max
            fresh = (fresh / scale).clip(-most, most).to(FP8[kind]).view(cache.dtype)
        cache[blocks, :, places] = fresh[: len(slots)][real]


def attend(queries, key_cache, value_cache, output, bounds, lengths, scale, *options):
    causal, alibi, window, block_table, softcap, _, sinks, _, *scales, kind = options
    if not causal or alibi is not None:
        raise NotImplementedError("the rig only has causal attention, without ALiBi")
    group = queries.size(1) // key_cache.size(1)
    for request, length in enumerate(lengths.tolist()):
        rows = slice(*bounds[request : request + 2].tolist())
        if rows.start == rows.stop:
            continue
        history = torch.arange(length)
        blocks = block_table[request, history // key_cache.size(2)].long()
        places = history % key_cache.size(2)
        held = key_cache[blocks, :, places], value_cache[blocks, :, places]
        if kind in FP8:
            held = (own.view(FP8[kind]).float() * by for own, by in zip(held, scales, strict=True))
        keys, values = (own.float().repeat_interleave(group, 1).transpose(0, 1) for own in held)
        visible = history <= history[rows.start - rows.stop :, None]
        if window != -1:
            visible &= history > history[rows.start - rows.stop :, None] - window
        scores = queries[rows].float().transpose(0, 1) @ keys.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.size(1), 1)], 2)
        output[rows] = (scores.softmax(2)[..., :length] @ values).transpose(0, 1)


def attend_to_latents(output, queries, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row].long()].flatten(0, 1)[:length]
        output[row] = (queries[row] @ latents.T * scale).softmax(1) @ latents[:, : output.size(2)]


def convolve_one(inputs, tails, weight, bias, activation, blocks, *_):
    """One token for each request. tails: [block, channel, width - 1]."""
    blocks = blocks.flatten().long()
    window = torch.cat([tails[blocks], inputs[..., None]], 2)
    tails[blocks] = window[..., 1:]
    output = (window * weight).sum(2) + (0 if bias is None else bias)
    return silu(output) if activation else output


def scan(output, states, x, dt, a, b, c, d, _, bounds, *_chunks):
    """Mamba2. states: [request, head, head dim, state dim]. `scan_in_chunks` does the chunks."""
    b, c = (own.repeat_interleave(x.size(1) // own.size(1), 1) for own in (b, c))
    for state, rows in zip(states, pairwise(bounds.tolist()), strict=True):
        for t in range(*rows):
            state *= (dt[t] * a).exp()[:, None, None]
            state += (dt[t, :, None] * x[t])[..., None] * b[t, :, None]
            output[t] = (state * c[t, :, None]).sum(2) + d[:, None] * x[t]


def scan_in_chunks(whole, x, dt, a, b, c, size, out, **options):
    """For its prefix cache, vLLM asks for the state after each chunk, which only CUDA gives."""
    if not options["return_intermediate_states"]:
        return whole(x, dt, a, b, c, size, out, **options)
    options["return_intermediate_states"] = False
    first, owners, states = options["initial_states"], options["seq_idx"].tolist(), []
    for chunk, (start, end) in enumerate(pairwise(options["cu_chunk_seqlens"].tolist())):
        if chunk and owners[chunk] == owners[chunk - 1]:
            options["initial_states"] = states[-1]
        else:
            options["initial_states"] = None if first is None else first[owners[chunk]][None]
        options["cu_seqlens"], own = torch.tensor([0, end - start]), slice(start, end)
        states.append(whole(x[own], dt[own], a, b[own], c[own], size, out[own], **options))
    return torch.cat(states)


def scan_one(states, x, dt, a, b, c, d, _, dt_bias, _softplus, blocks, _to, _null, output, *_rest):
    """The same for one token of each request. What is a head's own comes repeated."""
    own, dt = states[blocks.flatten().long()], softplus(dt + dt_bias)[..., 0]
    scan(output, own, x, dt, a[:, 0, 0], b, c, d[:, 0], None, torch.arange(len(x) + 1))
    states[blocks.flatten().long()] = own


def gated_delta(self, mixed_qkv, b, a, core_attn_out):
    """The convolution and the rule. A state is [head, value dim, key dim]."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    if (batch := (get_forward_context().attn_metadata or {}).get(self.prefix)) is None:
        return
    if batch.spec_sequence_masks is not None:
        raise NotImplementedError("the rig's gated delta rule takes no drafts")
    (tails, states), weight = self.kv_cache, self.conv1d.weight[:, 0]
    tails = (tails if is_conv_state_dim_first() else tails.mT)[..., : weight.size(1) - 1]
    decays = (-self.A_log.exp() * softplus(a + self.dt_bias)).exp()
    betas = b.sigmoid() * getattr(self, "beta_scale", 1)
    for request, rows in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        block = batch.non_spec_state_indices_tensor[request]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            tails[block] = states[block] = 0
        inputs = torch.cat([tails[block], mixed_qkv[slice(*rows)].T], 1)
        tails[block] = inputs[:, -tails.size(2) :]
        mixed = silu((inputs.unfold(1, weight.size(1), 1) * weight[:, None]).sum(2)).T
        (queries,), (keys,), (values,) = self.rearrange_mixed_qkv(mixed)
        queries, keys = (
            normalize(own, dim=2).repeat_interleave(values.size(1) // own.size(1), 1)
            for own in (queries, keys)
        )
        state = states[int(block)]
        for t, query, key, value in zip(range(*rows), queries, keys, values, strict=True):
            state *= decays[t, :, None, None]
            update = betas[t, :, None] * (value - (state * key[:, None]).sum(2))
            state += update[..., None] * key[:, None]
            core_attn_out[t] = (state * query[:, None]).sum(2) * query.size(1) ** -0.5


def mix_experts(output, inputs, up, down, up_bias, down_bias, weights, chosen, is_weighted, act, _):
    """up: [expert, gate and up, hidden]. down: [expert, hidden, intermediate]."""
    if is_weighted:
        inputs, weights = inputs * weights, torch.ones_like(weights)
    wide = inputs @ up.mT + (0 if up_bias is None else up_bias[:, None])
    if act == "swigluoai":
        gate, linear = wide[..., ::2].clip(max=7), wide[..., 1::2].clip(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (linear + 1)
    else:
        gate, linear = wide.chunk(2, 2)
        inner = {"silu": silu}[act](gate) * linear
    each = inner @ down.mT + (0 if down_bias is None else down_bias[:, None])
    picked = each[chosen.long(), torch.arange(len(inputs))[:, None]]
    output.copy_((picked * weights[..., None]).sum(1))
