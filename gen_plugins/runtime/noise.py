"""How far two correct ways of running a model differ, and whether a result is within that.

A layer that quantizes its input turns a difference in the last bit into a whole step of its format,
so no table by dtype can say. Nor can two of the model's own paths, which may share every kernel.
The noise is therefore measured by changing the last bit of some activations on purpose.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.kernels.device import send

# A row's error is the standard deviation of its differences, as a share of that of its values.
# An error within these is accepted of any model.
_TOLERANCES, _OTHERWISE = {torch.float16: 0.02, torch.bfloat16: 0.08}, 2e-3
_MOST_ERROR = 0.7  # The logits after another prompt are about this far off.
_MEAN_MARGIN, _WORST_MARGIN = 1.4, 2.5  # Over the measured noise.
_FEWEST_FOR_A_MEAN = 8  # Rows.
# A change of one bit in float32 seldom carries a number across a step of a coarser format.
_LEAST_JITTER = 2**-17


def jittered(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values`, each moved by up to the last bit of `dtype`. It draws from no shared generator."""
    shares = send(np.random.default_rng(0).uniform(-1, 1, values.shape).astype("f4"), values.device)
    size = max(torch.finfo(dtype).eps, _LEAST_JITTER)
    return (values.float() * (1 + size * shares)).to(values.dtype)


def _usual(found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float32, less the tokens that the model bans with a huge negative logit."""
    usual = ~(expected <= -1e4).any(0)
    return found[:, usual].float(), expected[:, usual].float()


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """[rows]: the error of each row. Both are [rows, tokens]."""
    found, expected = _usual(found, expected)
    return (found - expected).std(1) / expected.std(1).clip(min=1e-30)


class Noise(NamedTuple):
    """A model's measured noise. The default, for one that has not been measured, is none."""

    mean: float = 0.0  # Of the rows' errors.
    worst: float = 0.0
    logprob: float = 0.0  # The root mean square of the differences in log-probability.

    @staticmethod
    def between(shaken: Tensor, plain: Tensor) -> "Noise":
        """From the same logits, worked out with and without `jittered` activations."""
        errors = row_errors(shaken, plain)
        one, other = (each.log_softmax(1) for each in _usual(shaken, plain))
        figures = errors.mean(), errors.max(), (one - other).square().mean().sqrt()
        return Noise(*torch.stack(figures).nan_to_num(0, 0).tolist())

    def rounding(self, dtype: torch.dtype, *, is_quantized: bool = False) -> float:
        """What `BeamSearch` must allow for each token: three standard deviations."""
        if not self.logprob:
            return rounding_of(dtype, is_quantized=is_quantized)
        return max(3 * self.logprob, rounding_of(torch.float32))

    def excess(self, found: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
        """None if the two differ only by rounding in `dtype`. Otherwise, the error and limit."""
        if found.shape != expected.shape:
            return f"the shape is {list(found.shape)}, not {list(expected.shape)}"
        errors = row_errors(found, expected)
        cases = [("worst", float(errors.max()), _WORST_MARGIN * self.worst)]
        if len(errors) >= _FEWEST_FOR_A_MEAN:
            cases.append(("mean", float(errors.mean()), _MEAN_MARGIN * self.mean))
        for name, error, allowed in cases:
            limit = max(_TOLERANCES.get(dtype, _OTHERWISE), min(allowed, _MOST_ERROR))
            if not error <= limit:
                return f"the {name} error is {error:.2g} of a row's spread, the limit {limit:.2g}"
        return None
