"""The Ray Data example, on a local Ray with two actors."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.examples import ROOT

pytestmark = pytest.mark.engine


def run_on_loopback(*arguments):
    with tempfile.TemporaryDirectory() as home:  # A short path, since Ray puts sockets in it.
        # Without this file, Ray asks the clouds' metadata services where it runs, even when its
        # usage statistics are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this selects 127.0.0.1.
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}',  # Two actors, and one to read and write.
        }
        command = [sys.executable, ROOT / "examples/ray_batches.py", *arguments]
        subprocess.run(command, env=os.environ | settings, check=True)


def test_two_actors_give_one_process_s_hits_and_mark_the_bad_rows(shop, tmp_path):
    rows = [{"user": n, "prompt": f"User {n}:", "exclude": list(range(n))} for n in range(24)]
    rows[3]["prompt"], rows[5]["exclude"], rows[10]["exclude"] = None, None, [None]
    parquet.write_table(pa.Table.from_pylist(rows), source := tmp_path / "users.parquet")
    flags = "--engine transformers --actors 2 --batch-size 4 -n 3".split()
    run_on_loopback(shop.model, shop.path, source, tmp_path / "hits", *flags)

    written = parquet.read_table(tmp_path / "hits").sort_by("user").to_pylist()
    errors = {row["user"]: row["error"] for row in written if row["error"]}
    assert errors.keys() == {3, 10} and "prompt" in errors[3] and "exclude" in errors[10]
    for given, row in zip(rows, written, strict=True):
        assert given.items() <= row.items()
        if not row["error"]:
            prompt = shop.tokenizer.encode(row["prompt"])
            hits = shop.hits(prompt, {"exclude": row["exclude"]}, num_beams=3)
            assert row["items"] == [str(item) for hit in hits for item in hit.items]
            scores = [hit.score for hit in hits for _ in hit.items]
            assert row["scores"] == pytest.approx(scores, abs=1e-4)
