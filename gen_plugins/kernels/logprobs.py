"""Log-probabilities over the tokens that a trie allows, with gradients."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gen_plugins.errors import InputError
from gen_plugins.kernels.device import on_device
from gen_plugins.kernels.torch_backend import candidates
from gen_plugins.trie.nodes import Nodes


def log_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The log-sum-exp of each group's values, [count]. values and groups: [entries]."""
    largest, _, rest = _shifted(values, groups, count)
    return largest + rest


def log_softmax(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The log-softmax of each value within its group. values and groups: [entries]."""
    _, shifted, rest = _shifted(values, groups, count)
    return shifted - rest[groups]


def _shifted(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shift each group's values so that the largest is 0, and no exponential can overflow.

    Returns the largest values [count], the shifted values [entries] and their log-sum-exps [count].
    """
    largest = values.new_full((count,), -torch.inf)
    largest.scatter_reduce_(0, groups, values.detach(), "amax")
    shifted = values - largest.nan_to_num(neginf=0)[groups]
    sums = values.new_zeros(count).index_add(0, groups, shifted.exp())
    # A sum is at least 1, or it is 0, and then the gradient of its log would be NaN.
    return largest, shifted, sums.clamp(min=0.5).log()


def over_allowed(
    logits: Tensor, nodes: Nodes, tokens: Tensor, lengths: Tensor, eos_token_ids: tuple[int, ...]
) -> Tensor:
    """`token_logprobs`, for checked arguments. The trie is walked on the device of `tokens`."""
    count, width, columns = logits.shape
    wanted, allowed, positions = _choices(nodes, tokens, eos_token_ids)
    allowed &= positions < lengths[:, None]
    picked = allowed & (wanted == tokens[:, positions])
    cells = torch.arange(count, device=tokens.device)[:, None] * width + positions
    is_found = torch.zeros(count * width, dtype=torch.long, device=tokens.device)
    is_found = is_found.index_add_(0, cells.flatten(), picked.flatten().long()).view(count, width)
    is_counted = torch.arange(width, device=tokens.device) < lengths[:, None]
    if tokens.is_cpu:
        _check_on_trie(tokens, is_counted & (is_found == 0))
        entries = [each[allowed] for each in (cells, wanted, allowed, picked)]
    else:
        # Dropping the choices that are not allowed would wait for the device, so they stay. Each
        # points at another column, since the backward pass is slow when many add to the same one.
        wanted = torch.where(
            allowed, wanted, torch.arange(len(positions), device=tokens.device) % columns
        )
        entries = [each.flatten() for each in (cells, wanted, allowed, picked)]
    cells, wanted, allowed, picked, is_found, is_counted = (
        each.to(logits.device, non_blocking=True) for each in (*entries, is_found, is_counted)
    )
    # The only read of the logits, so the backward pass makes one tensor of their size.
    values = logits[cells // width, cells % width, wanted]
    values = torch.where(
        allowed, values.to(torch.promote_types(values.dtype, torch.float32)), -torch.inf
    )
    own = torch.where(picked, log_softmax(values, cells, count * width), 0)
    logprobs = values.new_zeros(count * width).index_add(0, cells, own).view(count, width)
    return torch.where(is_counted, torch.where(is_found > 0, logprobs, -torch.inf), 0)


def _choices(
    nodes: Nodes, tokens: Tensor, eos_token_ids: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """List the tokens that could stand at each position of each row, all positions side by side.

    Returns the tokens and whether each is allowed, both [rows, choices], and the position of each
    choice, [choices].
    """
    device, arrays = tokens.device, on_device(nodes, tokens.device)
    eos, at = arrays.eos(eos_token_ids), torch.zeros(len(tokens), dtype=torch.long, device=device)
    parts = []
    for position, fan_out in enumerate(nodes.fan_outs[: tokens.shape[1]]):
        children, wanted, allowed = candidates(arrays, at, fan_out, eos)
        taken = allowed & (wanted == tokens[:, position, None])
        at = (pad(children + 1, (0, len(eos))) * taken).sum(1) - 1
        parts.append((wanted, allowed, torch.full(wanted.shape[1:], position, device=device)))
    # No item goes deeper, so only EOS is left.
    rest = torch.arange(len(parts), tokens.shape[1], device=device)
    wanted = eos.repeat(len(tokens), len(rest))
    rest = rest[:, None].expand(-1, len(eos)).flatten()
    parts.append((wanted, torch.ones_like(wanted, dtype=torch.bool), rest))
    wanted, allowed, positions = (torch.cat(each, -1) for each in zip(*parts, strict=True))
    return wanted, allowed, positions


def _check_on_trie(tokens: Tensor, is_off: Tensor) -> None:
    if is_off.any():
        row, position = is_off.nonzero()[0].tolist()
        raise InputError(
            f"row {row}, position {position}: the trie does not allow token "
            f"{int(tokens[row, position])} after {tokens[row, :position].tolist()!r:.200}. "
            "tokens must start at the item, and lengths must leave out the padding"
        )
