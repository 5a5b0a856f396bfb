"""Two real ranks under FSDP, on loopback."""

import os

import pytest
import torch

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, search
from tests.hf.models import PROMPT, subject
from tests.oracles import refused

pytestmark = pytest.mark.engine


def rank(number, rendezvous):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=number)
    model, trie = subject("tiny-llama").model, Trie.from_sequences([[5] * (1 + 3 * number)])
    assert len(search(model, trie, [PROMPT])[0]) == 1  # A whole copy on each rank is fine.
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with refused("sharded by FSDP"):
        search(model, trie, [PROMPT])
    with refused("sharded by FSDP"):
        model.generate(torch.tensor([PROMPT]), custom_generate=TrieBeamSearch(trie))


def test_a_sharded_model_is_refused_before_a_rank_can_hang(tmp_path):
    torch.multiprocessing.spawn(rank, (tmp_path / "rendezvous",), nprocs=2)
