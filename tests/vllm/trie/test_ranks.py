"""Two tensor-parallel ranks, on a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig import serve
from tests.rig.site.faults import CURSED_LENGTH
from tests.vllm.trie.world import PROMPT, call

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(world):
    with serve(
        world.model,
        *world.flags(),
        "--guided-decoding-trie-routes",
        env={"RIG_FAULTS": str(world.folder)},
        tensor_parallel_size=2,
        max_num_queued_reqs=8,
        distributed_executor_backend="mp",
        additional_config={"gen_plugins": {"beams": "worker"}},
    ) as started:
        yield started


def check_search(server, world, prompt=PROMPT, **options):
    _, reply = call(server, "/v1/trie/search", {"prompt": prompt, "trie": "wide", **options})
    expected = world.expected("wide", prompt, **options)
    assert [hit["items"] for hit in reply["hits"]] == [hit.items for hit in expected]
    scores = [hit["score"] for hit in reply["hits"]]
    assert scores == pytest.approx([hit.score for hit in expected], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 1}, {"renormalize": True}])
def test_the_hits_are_those_of_transformers(server, world, options):
    check_search(server, world, num_beams=100, **options)


def test_the_narrow_output_layer_gathers_its_rows_from_both_ranks(server, world):
    ids, options = list(range(0, 3 * 8192, 100)), {"num_beams": 20, "renormalize": True}
    _, reply = call(
        server, "/v1/trie/search", {"prompt": PROMPT, "trie": "wide", "include": ids, **options}
    )
    expected = world.expected(world.tries["wide"].filter(include=ids), **options)
    assert [hit["items"] for hit in reply["hits"]] == [hit.items for hit in expected]
    assert "whole output layer" not in server.log


def test_without_a_seed_the_ranks_still_draw_alike(server):
    status, reply = call(
        server, "/v1/trie/search", {"prompt": PROMPT, "trie": "wide", "do_sample": True}
    )
    assert (status, len(reply["hits"])) == (200, 10)


def test_a_search_that_fails_on_one_rank_ends_alone(server, world):
    with ThreadPoolExecutor(4) as pool:
        cursed = pool.submit(call, server, "/v1/trie/search", {"prompt": "x" * CURSED_LENGTH})
        list(pool.map(lambda prompt: check_search(server, world, prompt), "abc"))
    status, reply = cursed.result()
    assert status == 500 and "one of the tensor-parallel ranks" in reply["error"]["message"]
    check_search(server, world)


def test_a_batch_may_be_larger_than_the_queue_and_only_other_requests_fill_that(server):
    status, reply = call(server, "/v1/trie/search", {"prompts": ["a"] * 10, "trie": "wide"})
    assert (status, [len(own["hits"]) for own in reply["results"]]) == (200, [10] * 10)
    free = {"n": 8, "max_tokens": 400, "ignore_eos": True, "vllm_xargs": {"trie": "none"}}
    create = server.client.completions.create
    with create(model=server.model, prompt="a", stream=True, extra_body=free) as stream:
        next(stream)
        status, reply = call(server, "/v1/trie/search", {"prompt": PROMPT})
    assert status == 503 and "currently busy" in reply["error"]["message"]
