"""The fast order of many rows is that of a stable sort."""

import numpy as np

from gen_plugins.beam.nodes import order_within


def test_ties_go_to_the_earlier_row():
    rng = np.random.default_rng(0)
    for size in rng.integers(200, 3000, 50):
        groups = rng.integers(0, 9, size)
        costs = rng.choice([np.inf, 0.0, -0.0, *rng.random(50)], size)
        assert order_within(groups, costs).tolist() == np.lexsort((costs, groups)).tolist()
