import pytest
import torch
import xgrammar

from gen_plugins.kernels import apply_bitmask

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [None, [3, 0]])
def test_apply_bitmask_equals_xgrammar(backend, device, dtype, rows):
    torch.manual_seed(0)
    expected = torch.randn(4, 5003).to(dtype)
    bitmask = xgrammar.allocate_token_bitmask(4, 5003).random_(-(2**31), 2**31)
    logits = expected.to(device, copy=True)
    xgrammar.apply_token_bitmask_inplace(expected, bitmask, indices=rows)
    apply_bitmask(logits, bitmask.to(device), rows=rows, backend=backend)
    assert torch.equal(logits.cpu(), expected)
    assert expected.isinf().any()
