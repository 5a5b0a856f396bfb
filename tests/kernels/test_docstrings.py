import doctest

from gen_plugins import kernels


def test_each_public_function_s_example_runs():
    results = doctest.testmod(kernels.api)
    assert results.attempted and not results.failed
    assert all(">>>" in getattr(kernels, name).__doc__ for name in kernels.__all__)
