import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins.kernels.shortlist import shortlist
from tests.kernels.conftest import DEVICE


@given(st.data())
def test_keeps_the_sure_then_the_best_with_ties_in_order(data):
    value = st.sampled_from([0.0, -1.0, -2.5, -np.inf])
    logits = [data.draw(st.lists(value, min_size=12, max_size=12)) for _ in range(3)]
    rows = []
    for _ in logits:
        tokens = data.draw(st.lists(st.integers(0, 11), min_size=1, unique=True))
        sure = data.draw(st.integers(0, min(2, len(tokens))))
        rows.append((np.array(tokens), sure, data.draw(st.integers(max(sure, 1), len(tokens)))))
    candidates, sures, keeps = zip(*rows, strict=True)
    tensor = torch.tensor(logits, dtype=torch.bfloat16, device=DEVICE)
    places, values = shortlist(tensor, torch.ones(3, device=DEVICE), candidates, sures, max(keeps))
    for row, (tokens, sure, keep) in enumerate(rows):
        scores = [logits[row][token] - 1 for token in tokens]
        ranked = [*range(sure), *sorted(range(sure, len(tokens)), key=lambda at, s=scores: -s[at])]
        assert places[row, :keep].tolist() == ranked[:keep]
        assert values[row, :keep].tolist() == pytest.approx([scores[at] for at in ranked[:keep]])
