"""What a gated delta rule or a Mamba2 layer keeps for a node: a key, an update and a decay.

One head keeps a matrix S, and for each token does

    S = exp(g) S + outer(k, u);   out = q S

In Mamba2, u = dt x. In the delta rule, u = beta (v - exp(g) k S). Unrolled from the prompt's S0,

    S(n) = exp(G(n)) S0 + sum over a in path(n) of exp(G(n) - G(a)) outer(k(a), u(a))

where G sums g along the path. So a node stores k, u and g, much as attention stores a key and a
value, and all nodes read the one S0. A matrix for each beam would take megabytes in each layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.kernels.attention.torch_twin import CHUNK_ON_CPU, CHUNK_ON_DEVICE
from gen_plugins.runtime.state.tables import PromptState, grown, steps_up, stored


class RecurrenceCache(NamedTuple):
    """One layer's vectors of nodes. Each key head serves a group of adjacent heads.

    Both rules ignore rows past the tree's nodes. They return the outputs, as [nodes, heads, value
    size] in the cache's dtype, and the cache to use from now on. Without gradients that has the
    same memory as this one. Nothing waits for the device.
    """

    keys: Tensor  # [key heads, slots, key size]
    updates: Tensor  # [heads, slots, value size]
    log_decays: Tensor  # [slots, heads]: each node's own.

    @staticmethod
    def empty(
        heads: tuple[int, int], slots: int, sizes: tuple[int, int], **like: Any
    ) -> "RecurrenceCache":
        """`heads` and `sizes` are those of the keys and of the values. `like` has a device.

        The cache is float32, as the engines' own kernels compute, unless `like` has a wider dtype.
        """
        like["dtype"] = torch.promote_types(like.get("dtype", torch.float32), torch.float32)
        shapes = (heads[0], slots, sizes[0]), (heads[1], slots, sizes[1]), (slots, heads[1])
        return RecurrenceCache(*(torch.empty(shape, **like) for shape in shapes))

    @property
    def slot_bytes(self) -> int:
        numbers = sum(len(table) * table.shape[2] for table in self[:2]) + len(self.updates)
        return numbers * self.keys.itemsize

    def with_room(self, slots: int) -> "RecurrenceCache":
        """This cache, or a larger copy of it if it has fewer slots."""
        return RecurrenceCache(*(grown(table, slots) for table in self))

    def gated_delta(
        self,
        tree: Tree,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        state_of: PromptState,
    ) -> tuple[Tensor, "RecurrenceCache"]:
        """Run the gated delta rule.

        Args:
            queries: [rows, key heads, key size], as are the keys. Both are scaled to length 1 here,
                and the queries are then divided by the root of their size.
            values: [rows, heads, value size].
            log_decays: [rows, heads], as are the betas.
            state_of: Gives a prompt's state, as [heads, key size, value size].
        """
        probes = torch.stack([queries, keys], 2).to(self.keys.dtype)
        probes = probes * (probes.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        out, cache = self._run(tree, probes, probes[:, :, 1], values, log_decays, betas, state_of)
        return out * queries.shape[2] ** -0.5, cache

    def mamba2(
        self,
        tree: Tree,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        time_steps: Tensor,
        rates: Tensor,
        skips: Tensor,
        state_of: PromptState,
    ) -> tuple[Tensor, "RecurrenceCache"]:
        """Run Mamba2's selective scan.

        Args:
            queries: Mamba's C, as [rows, groups, state size]. The keys are its B.
            values: Its x, as [rows, heads, head size].
            time_steps: Its dt, after the bias and the softplus, as [rows, heads].
            rates: Its A, which is negative, as [heads]. The skips are its D.
            state_of: Gives a prompt's state, as [heads, state size, head size].
        """
        probes, steps = queries[:, :, None].to(self.keys.dtype), time_steps.to(self.keys.dtype)
        updates = values * steps[..., None]
        out, cache = self._run(tree, probes, keys, updates, steps * rates, None, state_of)
        return out.addcmul(values[: len(out)], skips[:, None]), cache

    def _run(
        self,
        tree: Tree,
        probes: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        betas: Tensor | None,
        state_of: PromptState,
    ) -> tuple[Tensor, "RecurrenceCache"]:
        """probes: [rows, key heads, 1 or 2, key size], the query and for the delta rule the key."""
        slots, is_node = steps_up(tree, tree.shape.depth)
        count, own, group = len(slots), slots[:, 0], len(self.updates) // len(self.keys)
        probes, updates = (
            probes[:count].transpose(0, 1).contiguous(),
            values[:count].transpose(0, 1),
        )
        key_table = stored(self.keys, own, keys[:count].transpose(0, 1))
        decay_table = stored(self.log_decays, own, log_decays[:count])
        # [heads, nodes, 1, depth]: the log of the decay from just before each ancestor to the node.
        fades = (decay_table[slots] * is_node[..., None]).cumsum(1).permute(2, 0, 1)[:, :, None]
        with torch.autocast(probes.device.type, enabled=False):
            read = _read_prompts(tree, probes, state_of) * fades[..., -1:].exp()
            weights = _along_paths(lambda x, above: x @ above.mT, probes, key_table, slots)
            decays = torch.nn.functional.pad(fades[..., :-1], (1, 0)).exp() * is_node[:, None]
            weights = weights.repeat_interleave(group, 0) * decays
            if betas is not None:
                betas = betas[:count].T[..., None]
                updates = betas * (updates - read[:, :, 1])
                weights = _solved(weights, betas, slots, len(decay_table), tree.shape.is_nested)
            update_table = stored(self.updates, own, updates)
            mixed = _along_paths(torch.matmul, weights, update_table, slots)
        if betas is not None:
            update_table = stored(update_table, own, mixed[:, :, 1])
        out = (read[:, :, 0] + mixed[:, :, 0]).transpose(0, 1)
        return out, RecurrenceCache(key_table, update_table, decay_table)


def _read_prompts(tree: Tree, probes: Tensor, state_of: PromptState) -> Tensor:
    """Multiply probes, [key heads, nodes, n, key size], by their S0: [heads, nodes, n, size]."""
    parts = []
    for span in tree.spans:
        state = state_of(span).to(probes.dtype).unflatten(0, (len(probes), -1))
        own = probes[:, None, span.first_row : span.end_row].flatten(2, 3)
        parts.append((own @ state).flatten(0, 1))
    return (torch.cat(parts, 1) if parts[1:] else parts[0]).unflatten(1, probes.shape[1:3])


def _along_paths(
    product: Callable[[Tensor, Tensor], Tensor], left: Tensor, table: Tensor, slots: Tensor
) -> Tensor:
    """Multiply `left`, [heads, nodes, ...], by each path's vectors, [heads, nodes, depth, size].

    They are gathered for a few nodes at a time, since all would take depth times the table.
    """
    chunk = CHUNK_ON_CPU if left.is_cpu else CHUNK_ON_DEVICE
    step = max(chunk // (len(table) * slots.shape[1] * table.shape[2]), 1)
    parts = [
        product(own, table.index_select(1, paths.flatten()).unflatten(1, paths.shape))
        for own, paths in zip(left.split(step, 1), slots.split(step), strict=True)
    ]
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def _solved(
    weights: Tensor, betas: Tensor, slots: Tensor, slot_count: int, is_nested: bool
) -> Tensor:
    """Turn weights on the delta rule's updates into weights on what the table holds for now.

    For a node of this batch, the table holds r = beta (v - exp(G) k S0). Its update is r less a
    weighted sum of its ancestors' updates. Substituting that, one level at a time up the path,
    touches a number for each ancestor where computing the updates would touch a vector, and needs
    no list of the levels on the host.

    Args:
        weights: [heads, nodes, 2, depth], of each node's query and key on its path, upwards.

    Returns:
        The same shape: the weights that give the query's sum, and those that give the update.
    """
    heads, _, _, depth = weights.shape
    owed = betas * weights[:, :, 1, 1:]  # [heads, nodes, depth - 1]
    rest = torch.stack([weights[:, :, 0, 1:] - weights[:, :, 0, :1] * owed, -owed], 2)
    columns = [torch.stack([weights[:, :, 0, :1], torch.ones_like(weights[:, :, 0, :1])], 2)]
    if is_nested:  # The nodes of earlier batches owe nothing, as their updates are final.
        owed = owed.new_zeros(heads, slot_count, depth - 1).index_copy(1, slots[:, 0], owed)
        for step in range(1, depth - 1):
            columns.append(rest[..., :1])
            above = owed[:, :, : depth - 1 - step].index_select(1, slots[:, step])
            rest = rest[..., 1:] - columns[-1] * above[:, :, None]
    return torch.cat([*columns, rest], 3)
