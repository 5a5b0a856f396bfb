"""The flags, and what stops a start."""

import subprocess
import sys
from pathlib import Path

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gen_plugins import Trie
from gen_plugins.serving.store import Catalog
from gen_plugins.vllm import hooks
from gen_plugins.vllm.settings import Settings
from tests.oracles import refused
from tests.rig import ServerExited, llm_options, serve

pytestmark = pytest.mark.engine


def parsed(*flags):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return AsyncEngineArgs.from_cli_args(parser.parse_args(list(flags)))


def configure(world, **settings):
    options = llm_options(additional_config={"gen_plugins": settings})
    return EngineArgs(world.model, **options).create_engine_config()


@pytest.mark.parametrize(
    ("flags", "tries", "backend"),
    [
        ([], None, "auto"),
        (["--guided-decoding-backend", "xgrammar"], None, "xgrammar"),
        (["--guided-decoding-backend", "trie"], {}, "auto"),
        (["--structured-outputs-config", '{"backend": "trie"}'], {}, "auto"),
        (["--structured-outputs-config.backend", "trie"], {}, "auto"),
        (
            ["--guided-decoding-trie-path", "./day=3/a.trie", "b=c.trie"],
            {"default": "./day=3/a.trie", "b": "c.trie"},
            "auto",
        ),
    ],
)
def test_flags_become_settings(flags, tries, backend):
    args = parsed(*flags)
    assert args.additional_config == ({} if tries is None else {"gen_plugins": {"tries": tries}})
    assert args.structured_outputs_config.backend == backend


def test_the_parsed_arguments_alone_carry_the_tries():
    """Spawned API servers get them, and read them before any plugin has loaded."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--guided-decoding-trie-path", "a.trie"])
    assert args.additional_config == {"gen_plugins": {"tries": {"default": "a.trie"}}}


def test_two_files_for_one_name_are_refused():
    with pytest.raises(SystemExit, match="two files for 'default'"):
        parsed("--guided-decoding-trie-path", "a.trie", "b.trie")


def test_the_flags_show_in_help():
    command = [Path(sys.executable).with_name("vllm"), "serve", "--help"]
    text = "".join(subprocess.check_output(command, text=True).split())
    assert "--guided-decoding-backend" in text and "--guided-decoding-trie-path" in text


def test_a_wrong_tokenizer_stops_the_command_before_the_weights_with_one_message(world, tmp_path):
    Trie.from_strings(["Paris"], "openai-community/gpt2").save(tmp_path / "a.trie")
    flags = "--guided-decoding-backend", "trie", "--guided-decoding-trie-path", tmp_path / "a.trie"
    with pytest.raises(ServerExited) as caught, serve(world.model, *flags):
        pass
    assert "a.trie: the trie was built for another tokenizer" in caught.value.log
    assert "Loading weights" not in caught.value.log and "Traceback" not in caught.value.log


def test_a_bad_trie_or_setting_names_the_cause(world, tmp_path):
    path = tmp_path / "a.trie"
    with refused("cannot read .*a.trie", FileNotFoundError):
        configure(world, tries={"a": path})
    path.write_bytes(Path(world.paths["default"]).read_bytes()[:-1] + b"!")
    with refused("a.trie fails its checksum"):
        configure(world, tries={"a": path})
    Trie.from_sequences([[5, world.tokenizer.eos_token_id]]).save(path)
    with refused("a.trie: row 0 holds the EOS token"):
        configure(world, tries={"a": path})
    with refused("'none' cannot name a trie"):
        configure(world, tries={"none": path})
    with refused("no setting 'trys'"):
        configure(world, trys={})


def test_a_front_end_or_release_that_cannot_enforce_a_trie_stops_the_start(world, monkeypatch):
    with monkeypatch.context() as patch, refused("Rust front end"):
        patch.setenv("VLLM_USE_RUST_FRONTEND", "1")
        configure(world, tries=world.paths)
    gone = hooks.Target("vllm.v1.engine.input_processor", "InputProcessor.renamed")
    monkeypatch.setitem(hooks.LEDGER, "trie", (*hooks.LEDGER["trie"], gone))
    with refused("does not fit this version of vLLM: .*InputProcessor.renamed"):
        configure(world, tries=world.paths)


def test_entry_points_supply_tries_and_a_broken_one_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "shop_tries.py").write_text(
        "from gen_plugins import Trie\ndef shoes(): return Trie.from_sequences([[4, 5]])\n"
    )
    (info := tmp_path / "shop-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shop\nVersion: 1\n")
    entries = "[gen_plugins.tries]\nshoes = shop_tries:shoes\nhats = shop_tries:gone\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    catalog = Catalog(Settings({}))
    assert [4, 5] in catalog.get("shoes").trie
    with refused("'hats' is not served: .*gone"):
        catalog.get("hats")
    (info / "entry_points.txt").write_text(entries.replace("hats", "default"))
    (tmp_path / "reinstalled").touch()
    with refused("entry 'default' failed"):
        Catalog(Settings({}))
