import pytest

from tests.rig import use_cpu

use_cpu()

PLUGINS = (
    "cpu_shim,gen_plugins_trie,gen_plugins_routes,gen_plugins_detokenizer,gen_plugins_token_text"
)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from tests.vllm.trie.world import World

    return World(tmp_path_factory.mktemp("world"))
