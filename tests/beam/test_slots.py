import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam import passes
from gen_plugins.beam.ops import HOST
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.beam.slots import Slots
from tests.beam.test_search import LOOK_AHEADS
from tests.oracles import catalogs


@given(st.lists(catalogs(longest=8), min_size=1, max_size=3), st.integers(1, 4), LOOK_AHEADS)
def test_a_path_holds_the_node_s_ancestors_though_slots_are_reused(tries, width, look_ahead):
    slots, holders, lineages, rng, most = Slots(), {}, {}, np.random.default_rng(0), 0

    def engine(ran):
        nonlocal most
        names, parents = ran.places.names().tolist(), ran.places.parent_names().tolist()
        if ran.places.depths[0]:
            paths = slots.assign(ran.places)
            holders.update(zip(paths[:, -1].tolist(), names, strict=True))
            for name, parent, path in zip(names, parents, paths.tolist(), strict=True):
                lineages[name] = lineage = [*lineages.get(parent, []), name]
                filler = [name] * (len(path) - len(lineage))
                assert [holders[slot] for slot in path] == lineage + filler
            most = max(most, len({node for name in names for node in lineages[name]}))
            assert slots.count == most
        return -rng.random(len(ran.moves.tokens)), HOST

    queries = [Query(Trie.from_sequences(each), SearchOptions(num_beams=width)) for each in tries]
    passes.run(BeamSearch(queries, (9,)), engine, look_ahead)
