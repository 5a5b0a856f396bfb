import os

import pytest
import torch

# With this variable set, the same tests run on the GPU.
DEVICE = torch.device("cuda:0" if os.environ.get("GEN_PLUGINS_TEST_GPU") else "cpu")


@pytest.fixture(params=["cpu", "torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cpu") if backend == "cpu" else DEVICE
