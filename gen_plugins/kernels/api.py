"""Checks what callers pass, and hands it to a backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.kernels.backends import Backend, MaskShape, choose
from gen_plugins.kernels.bits import MINUS_INFINITY
from gen_plugins.kernels.in_place import writable
from gen_plugins.kernels.logprobs import over_allowed
from gen_plugins.trie.fit import as_eos_ids, check_model
from gen_plugins.trie.trie import Trie, contents_of

_INDEX_TYPES = (torch.int32, torch.int64)


def apply_bitmask(
    logits: Tensor,
    bitmask: Tensor,
    *,
    rows: Tensor | Sequence[int] | None = None,
    backend: str = "auto",
) -> None:
    """Set to -inf, in place, each logit whose bit is 0 or lies past the mask.

    Args:
        logits: [batch, vocabulary], or one row. float32, float16 or bfloat16.
        bitmask: int32 [batch, words], as xgrammar makes it: low bit first, and 1 means allowed.
            Unlike xgrammar's kernel, this one also masks the columns past its end.
        rows: The rows to mask, each by the same row of the bitmask. By default, all.
        backend: "auto", "cpu", "triton" or "torch".

    Returns:
        None. `logits` is changed.

    Raises:
        GenPluginsError: An argument has the wrong type, shape, device or value, or the backend
            cannot run on the device. It is also a TypeError, ValueError or ImportError.

    Examples:
        >>> import torch
        >>> logits = torch.zeros(1, 4)
        >>> apply_bitmask(logits, torch.tensor([[0b0101]], dtype=torch.int32))
        >>> logits.tolist()
        [[0.0, -inf, 0.0, -inf]]
    """
    logits = _checked_logits(logits)
    bitmask = _checked("bitmask", _as_batch(bitmask), logits, 2, (torch.int32,))
    if rows is None and len(bitmask) < len(logits):
        raise InputError(f"bitmask has {len(bitmask)} rows, and logits has {len(logits)}")
    if rows is not None:
        logits = logits[: len(bitmask)]
        rows = _integers_on_device("rows", rows, logits, 1, below=len(logits)).long().contiguous()
    kernels = _choose(backend, "bitmask", logits, rows)
    if logits.numel() and (rows is None or len(rows)):
        with writable(logits) as packed:
            kernels.apply_bitmask(packed, bitmask.contiguous(), rows)


def mask_logits(
    logits: Tensor,
    trie: Trie,
    tokens: Tensor | Sequence[Sequence[int]],
    lengths: Tensor | Sequence[int],
    eos_token_ids: int | Sequence[int],
    *,
    backend: str = "auto",
) -> None:
    """Set to -inf, in place, each logit that the trie does not allow next.

    A row that is finished or off the trie allows only EOS. If every logit that a row allows is
    already -inf, they become 0, so that the row can still be sampled.

    Args:
        logits: [batch, vocabulary], or one row. float32, float16 or bfloat16.
        trie: The items to keep to.
        tokens: [batch, positions], what each row has generated, without its prompt.
        lengths: [batch]. Row `i` has generated `tokens[i, :lengths[i]]`.
        eos_token_ids: The tokens that may follow a whole item.
        backend: "auto", "cpu", "triton" or "torch".

    Returns:
        None. `logits` is changed.

    Raises:
        GenPluginsError: An argument has the wrong type, shape, device or value, the trie has
            tokens outside the vocabulary, or the backend cannot run on the device. It is also a
            TypeError, ValueError or ImportError.

    Examples:
        >>> import torch
        >>> from gen_plugins import Trie
        >>> logits = torch.zeros(1, 4)
        >>> mask_logits(logits, Trie.from_sequences([[1, 2], [1, 3]]), [[1]], [1], 0)
        >>> logits.tolist()
        [[-inf, -inf, 0.0, 0.0]]
    """
    logits = _checked_logits(logits)
    tokens = _integers_on_device("tokens", tokens, logits, 2)
    lengths = _integers_on_device("lengths", lengths, logits, 1, below=tokens.shape[1] + 1)
    if not len(logits) == len(tokens) == len(lengths):
        raise InputError(
            f"logits, tokens and lengths have {len(logits)}, {len(tokens)} and {len(lengths)} "
            "rows; they must have the same number"
        )
    mask_rows(logits, trie, tokens, lengths, as_eos_ids(eos_token_ids), backend=backend)


def token_logprobs(
    logits: Tensor,
    trie: Trie,
    tokens: Tensor | Sequence[Sequence[int]],
    lengths: Tensor | Sequence[int],
    eos_token_ids: int | Sequence[int],
) -> Tensor:
    """The log-probability of each token, among those that the trie allows after the ones before.

    Args:
        logits: [rows, positions, vocabulary], where `logits[i, t]` predicts `tokens[i, t]`.
        trie: The items that the tokens were kept to.
        tokens: [rows, positions], from the first token of each item.
        lengths: [rows], how many of each row's tokens count, with EOS. The rest are padding.
        eos_token_ids: The tokens that may follow a whole item.

    Returns:
        [rows, positions] in float32 (float64 for such logits), with gradients, and 0 from
        `lengths[i]` on. If `tokens` or `lengths` is on a device, where a check would have to wait,
        a token that the trie does not allow gets -inf. After EOS, only EOS is allowed.

    Raises:
        GenPluginsError: An argument has the wrong type, shape, device or value, or `tokens` is on
            the host and leaves the trie. It is also a TypeError or ValueError.

    Examples:
        >>> import torch
        >>> from gen_plugins import Trie
        >>> trie = Trie.from_sequences([[1, 2], [1, 3]])
        >>> token_logprobs(torch.zeros(1, 2, 4), trie, [[1, 3]], [2], 0).exp().tolist()
        [[1.0, 0.5]]
    """
    logits = _checked("logits", logits, logits, 3, (*MINUS_INFINITY, torch.float64))
    tokens = _integers("tokens", tokens, logits, 2)
    lengths = _integers("lengths", lengths, logits, 1, below=tokens.shape[1] + 1)
    if tokens.device != lengths.device:
        tokens, lengths = (each.to(logits.device, non_blocking=True) for each in (tokens, lengths))
    if tokens.shape != logits.shape[:2] or len(lengths) != len(tokens):
        shapes = (tuple(each.shape) for each in (logits, tokens, lengths))
        raise InputError(
            "logits, tokens and lengths must be [rows, positions, vocabulary], [rows, positions] "
            "and [rows], not {}, {} and {}".format(*shapes)
        )
    eos = as_eos_ids(eos_token_ids)
    check_model(trie, eos, logits.shape[2])
    return over_allowed(logits, contents_of(trie).nodes, tokens, lengths, eos)


def mask_rows(
    logits: Tensor,
    trie: Trie,
    tokens: Tensor,
    lengths: Tensor,
    eos_token_ids: tuple[int, ...],
    *,
    rows: Tensor | None = None,
    backend: str = "auto",
) -> int:
    """`mask_logits` for the adapters, whose tensors are known to fit.

    rows: int64, the distinct row of `logits` for each row of `tokens`, or -1 to skip it.
    Returns how many rows had only -inf among their allowed logits. On a device, counting them
    would mean a wait, so it returns 0.
    """
    check_model(trie, eos_token_ids, logits.shape[1])
    kernels = _choose(backend, "trie", logits, rows)
    if not len(tokens):
        return 0
    with writable(logits) as packed:
        nodes = contents_of(trie).nodes
        return kernels.mask_rows(packed, nodes, tokens, lengths, eos_token_ids, rows)


def _choose(backend: str, operation: str, logits: Tensor, rows: object) -> Backend:
    if not logits.is_cuda:
        return choose(backend, logits.device)
    columns = logits.shape[1]
    stride = logits.stride(0) if logits.stride(1) == 1 else columns
    shape = MaskShape.of(operation, logits.dtype, columns, stride, by_index=rows is not None)
    return choose(backend, logits.device, shape)


def _as_batch(tensor: Any) -> Any:
    return tensor[None] if isinstance(tensor, Tensor) and tensor.ndim == 1 else tensor


def _checked_logits(logits: Tensor) -> Tensor:
    logits = _checked("logits", _as_batch(logits), logits, 2, tuple(MINUS_INFINITY))
    (near, count), (far, rest) = sorted(zip(logits.stride(), logits.shape, strict=True))
    if (count > 1 and near == 0) or (rest > 1 and far < max(near * (count - 1) + 1, 1)):
        raise InputError("logits are changed in place, so their rows cannot share memory")
    return logits


def _checked(
    name: str, tensor: Any, logits: Tensor, ndim: int, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise InputTypeError(f"{name} must be a dense torch tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InputTypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.ndim != ndim:
        raise InputError(f"{name} must have {ndim} dimensions, not shape {tuple(tensor.shape)}")
    if tensor.device != logits.device:
        raise InputError(f"{name} is on {tensor.device}, and logits is on {logits.device}")
    return tensor


def _integers_on_device(
    name: str, given: Any, logits: Tensor, ndim: int, below: int | None = None
) -> Tensor:
    """Check a list of integers, or a tensor on the logits' device, and return it on that device."""
    if isinstance(given, Tensor) and given.device != logits.device:
        _checked(name, given, logits, ndim, _INDEX_TYPES)  # Raises.
    return _integers(name, given, logits, ndim, below).to(logits.device)


def _integers(name: str, given: Any, logits: Tensor, ndim: int, below: int | None = None) -> Tensor:
    """Check integers, and leave them where they are: on the host, or on the logits' device.

    Their range is checked only on the host. The kernels guard against bad values on a device.
    """
    if not isinstance(given, Tensor):
        try:
            given = torch.tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(f"{name} must be a tensor of integers: {error}") from None
        given = given if given.numel() else given.long()
    _checked(name, given, given if given.is_cpu else logits, ndim, _INDEX_TYPES)
    if below is not None and given.is_cpu and given.numel():
        low, high = map(int, given.aminmax())
        if low < 0 or high >= below:
            raise InputError(
                f"{name} must be from 0 to {below - 1}, not {low if low < 0 else high}"
            )
    return given
