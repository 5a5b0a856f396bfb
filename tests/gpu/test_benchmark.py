import pytest

from benchmarks import gpu

pytestmark = pytest.mark.engine


def test_the_gpu_benchmark_runs_in_miniature_on_the_cpu():
    sizes = {
        f"{side}_{part}": 1 for side in ("encoder", "decoder") for part in ("layers", "ffn_dim")
    }
    qwen = gpu.QWEN | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small = {
        "items": 5000,
        "calls": 1,
        "searches": [(20, 4)],
        "qwen": qwen | {"vocab_size": 30_000},
    }
    tables = list(gpu.run("cpu", **small, d_model=16, vocab_size=4000, **sizes))
    assert [len(table.targets) for table in tables] == [2, 1, 1, 0]
