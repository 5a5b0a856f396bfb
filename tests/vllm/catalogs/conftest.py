import tempfile

import pytest


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    """Gives each test its own folder of shared files. Call it to list them."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return lambda: sorted((tmp_path / "tmp").glob("*/*"))
