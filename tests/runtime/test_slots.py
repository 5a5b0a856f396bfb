import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam import passes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.runtime.slots import Slots
from tests.beam.test_search import LOOK_AHEADS
from tests.oracles import catalogs

PROMPTS = st.lists(st.tuples(catalogs(longest=8), st.booleans()), min_size=1, max_size=3)


@given(PROMPTS, st.integers(1, 4), LOOK_AHEADS)
def test_a_path_holds_the_node_s_ancestors_though_slots_are_reused(prompts, width, look_ahead):
    queries = [
        Query(Trie.from_sequences(items), SearchOptions(num_beams=width, exact=exact))
        for items, exact in prompts
    ]
    search, rng = BeamSearch(queries, (9,)), np.random.default_rng(0)
    slots, holders, lineages, most = Slots(search.is_exact), {}, {}, 0
    while not search.done:
        live = search.live
        ran = passes.plan(search, look_ahead) or passes.Pass(live, search.moves(live))
        keys, parents = ran.nodes.keys().tolist(), ran.nodes.parent_keys().tolist()
        if ran.nodes.depths[0]:
            paths = slots.assign(ran.nodes)
            holders.update(zip(paths[:, -1].tolist(), keys, strict=True))
            for key, parent, path in zip(keys, parents, paths.tolist(), strict=True):
                lineages[key] = lineage = [*lineages.get(parent, []), key]
                filler = [key] * (len(path) - len(lineage))
                assert [holders[slot] for slot in path] == lineage + filler
            kept = {key for key in lineages if search.is_exact[key >> 32]}
            most = max(most, len(kept | {node for key in keys for node in lineages[key]}))
            assert slots.count == most
        passes.advance(search, ran, -rng.random(len(ran.moves.tokens)))
