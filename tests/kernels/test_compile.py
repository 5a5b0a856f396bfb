import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    env["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    script = Path(__file__).with_name("compile_for_cuda.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=env))


def test_each_kernel_compiles_to_a_cubin_for_each_architecture(facts):
    assert all(entry["is_cubin"] for entry in facts["compiled"])
    assert {(entry["kernel"], entry["arch"]) for entry in facts["compiled"]} == {
        (kernel, arch)
        for kernel in ("apply_bitmask", "fill_bitmask", "score_moves", "attend_tree")
        for arch in (80, 90, 100)
    }


def test_full_tiles_are_stored_in_vectors_and_logits_are_never_read(facts):
    masks = [entry for entry in facts["compiled"] if entry["kernel"] == "apply_bitmask"]
    assert all(entry["wide_stores"] for entry in masks)
    # Half-precision logits are i16; the bitmask is i32 and the row indices are i64.
    assert {tuple(entry["loads"]) for entry in masks if entry["half"]} == {("i32", "i64")}


def test_attention_fits_the_shared_memory_of_the_smallest_gpu_of_each_architecture(facts):
    most = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # sm_86 and sm_89 have the least.
    entries = [entry for entry in facts["compiled"] if entry["kernel"] == "attend_tree"]
    assert [entry for entry in entries if not 0 < entry["shared"] <= most[entry["arch"]]] == []


def test_scoring_moves_spills_no_registers_and_has_no_atomics(facts):
    entries = [entry for entry in facts["compiled"] if entry["kernel"] == "score_moves"]
    assert {(entry["spilled"], entry["atomics"]) for entry in entries} == {(0, 0)}


def usual_heads(facts):
    entries = [entry for entry in facts["compiled"] if entry.get("case", "").startswith("head of")]
    assert len(entries) == 9  # 64, 128 and 256, on each architecture.
    return entries


def test_the_usual_heads_spill_no_registers_and_are_read_in_vectors(facts):
    for entry in usual_heads(facts):
        assert (entry["spilled"], entry["narrow_loads"]) == (0, 0), (entry["case"], entry["arch"])


def test_splits_meet_at_one_atomic_between_barriers_and_are_read_past_the_cache(facts):
    for entry in usual_heads(facts):
        steps = entry["ordering"]
        (at,) = (n for n, step in enumerate(steps) if step.startswith("atom"))
        assert {"gpu", "acq_rel"} <= set(steps[at].split("."))
        assert steps[at - 1] == steps[at + 1] == "bar.sync"
        assert {step for step in steps[at:] if step.startswith("ld")} == {"ld.global.cg"}


def test_a_new_batch_size_step_or_trie_compiles_nothing_new(facts):
    # One per kernel. With row indices, the trie's bitmask is laid out by entry: one more.
    assert facts["variants"] == [2, 3, 1, 1]
