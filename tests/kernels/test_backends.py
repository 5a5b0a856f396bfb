import gc
import sys
import weakref

import pytest
import torch

from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, backends, triton_backend
from gen_plugins.kernels.backends import MaskShape
from gen_plugins.kernels.device import on_device
from gen_plugins.trie.trie import contents_of
from tests.kernels.conftest import DEVICE
from tests.oracles import refused


@pytest.fixture
def unchecked():
    backends.triton_passes.cache_clear()
    yield
    backends.triton_passes.cache_clear()


@pytest.mark.parametrize("operation", ["trie", "bitmask"])
@pytest.mark.parametrize(("dtype", "columns"), [(torch.float32, 50_257), (torch.bfloat16, 32_000)])
def test_the_kernels_pass_their_check_at_first_use(
    unchecked, operation, dtype, columns, monkeypatch
):
    seen, run = set(), triton_backend.run_launches

    def watched(device, launches):
        launches = list(launches)
        seen.update((len(launches), *launch.arguments[1:4]) for launch in launches)
        run(device, launches)

    monkeypatch.setattr(triton_backend, "run_launches", watched)
    assert backends.triton_passes(
        DEVICE, MaskShape.of(operation, dtype, columns, columns, by_index=True)
    )
    # Just the kernels that will run, and for a vocabulary that 16 divides as it does the model's.
    ((launches, stride, _, width),) = seen
    assert (launches, stride % 16, width % 16) == (1 + (operation == "trie"), *[columns % 16] * 2)


def test_a_kernel_that_fails_its_check_gives_one_warning(unchecked, monkeypatch):
    monkeypatch.setattr(triton_backend, "apply_bitmask", lambda *_: None)
    with pytest.warns(RuntimeWarning, match="torch backend: .* wrong result") as caught:
        assert not backends.triton_passes(DEVICE, MaskShape("bitmask"))
        assert not backends.triton_passes(DEVICE, MaskShape("bitmask"))
    assert len(caught) == 1


def test_the_check_covers_row_indices_which_vllm_always_passes(unchecked, monkeypatch):
    whole = triton_backend.mask_rows
    monkeypatch.setattr(triton_backend, "mask_rows", lambda *given: whole(*given[:-1], None))
    with pytest.warns(RuntimeWarning, match="wrong result"):
        assert not backends.triton_passes(DEVICE, MaskShape(by_index=True))


def test_without_triton_cuda_gets_the_torch_backend(unchecked, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="triton is not installed"):
        assert backends.automatic(torch.device("cuda:0")) == "torch"
    with refused("'triton' extra", ImportError):
        apply_bitmask(torch.zeros(8), torch.zeros(1, dtype=torch.int32), backend="triton")


def test_a_trie_is_uploaded_once_and_a_filter_adds_only_its_nodes():
    trie = Trie.from_sequences([[n, n] for n in range(100)])
    whole = on_device(contents_of(trie).nodes, DEVICE)
    view = on_device(contents_of(trie.filter(exclude=[7])).nodes, DEVICE)
    assert on_device(contents_of(trie).nodes, DEVICE) is whole
    assert view.tokens is whole.tokens
    assert view.changed.tolist() == [8, 108]
    copy = weakref.ref(whole)
    del trie, whole, view
    gc.collect()
    assert copy() is None
