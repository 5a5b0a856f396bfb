import pytest

from tests.text import families as all_
from tests.text.families import load, params


@pytest.fixture(params=params(all_.TABLES, all_.ENGINE_TABLES))
def tabled(request):
    """Each family that has a table."""
    return load(request.param)


@pytest.fixture(params=params(all_.WINDOWS, all_.ENGINE_WINDOWS))
def windowed(request):
    """Each family that has none."""
    return load(request.param)


@pytest.fixture(params=params(all_.TABLES | all_.WINDOWS, all_.ENGINE_TABLES | all_.ENGINE_WINDOWS))
def family(request):
    return load(request.param)


@pytest.fixture
def gpt2():
    return load("gpt2").detok
