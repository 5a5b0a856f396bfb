"""The flags, and what stops a start."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gen_plugins import Trie
from gen_plugins.internals import Calls, Reads
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.requests import TrieRequest
from gen_plugins.vllm.compat import ledger
from gen_plugins.vllm.compat.config import why_no_search, why_not_in_worker
from gen_plugins.vllm.frontend import mask_route, startup
from tests.oracles import refused
from tests.rig import ServerExited, llm_options, serve
from tests.rig.server import as_flags
from tests.vllm.trie.world import prompt_search

pytestmark = pytest.mark.engine


def parsed(*flags):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return AsyncEngineArgs.from_cli_args(parser.parse_args(list(flags)))


def configure(world, engine=None, **settings):
    options = llm_options(additional_config={"gen_plugins": settings}, **engine or {})
    return EngineArgs(world.model, **options).create_engine_config()


def started(world, engine=None, **settings):
    """The front end of an engine that has not been started."""
    return startup._waiting.pop(configure(world, engine, **settings).instance_id)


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
    with refused("beams must be 'auto', 'worker' or 'steps'"):
        configure(world, beams="fast")


def test_only_a_server_with_the_rust_front_end_is_refused(world, monkeypatch):
    flags = "--model", world.model, *as_flags(llm_options()), *world.flags()[:2]
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert wire.configured(configure(world))  # An offline LLM has no front end to replace.
    with pytest.raises(SystemExit, match="Rust front end"):
        parsed(*map(str, flags)).create_engine_config()


def test_a_release_that_cannot_enforce_a_trie_stops_the_start(world, monkeypatch):
    gone = Calls("vllm.v1.engine.input_processor", "InputProcessor.renamed")
    moved = Reads("vllm.v1.structured_output", "Manager", "_bitmask")
    monkeypatch.setitem(ledger.LEDGER, "trie", (*ledger.LEDGER["trie"], gone, moved))
    with refused("does not fit this version of vLLM: .*InputProcessor.renamed.*Manager is missing"):
        configure(world, tries=world.paths)


def test_the_routes_flag_turns_on_the_routes_and_nothing_else():
    ours = parsed("--guided-decoding-trie-routes").additional_config
    assert ours == {"gen_plugins": {"tries": {}, "routes": True}}


def test_a_trie_s_path_is_no_part_of_the_compile_cache_s_key(world):
    def key(name):
        config = configure(world, tries={"a": world.paths[name]})
        assert wire.settings_of(config).tries == {"a": world.paths[name]}
        return (
            config.compile_factors()
            if hasattr(config, "compile_factors")
            else config.compute_hash()
        )

    assert key("default") == key("long")


def test_auto_masks_on_the_device_only_for_a_whole_served_trie(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mask_route, "current_platform", SimpleNamespace(is_cuda=lambda: True))
        front_end = started(world, tries=world.paths)

    def on_device(**asked):
        constraint = front_end.resolver.resolve(TrieRequest(**asked))
        given = front_end.settings, front_end.config, SamplingParams(), constraint
        return mask_route.is_on_device(*given, reasons=False)

    assert on_device(name="million")
    assert not on_device(name="million", exclude=[1])
    assert not on_device(choice=["a", "b"])


@pytest.mark.parametrize(
    ("engine", "settings", "message"),
    [
        (
            {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"},
            {},
            "sampling-mask",
        ),
        ({}, {"beams": "worker", "search_tokens": 100}, "384 tokens, and search_tokens is 100"),
    ],
)
def test_what_would_fail_midway_is_refused_before_the_first_request(
    world, engine, settings, message
):
    front_end = started(world, engine, tries=world.paths, **settings)
    prompt = {"type": "token", "prompt_token_ids": [5]}
    with refused(message):
        prompt_search(front_end, "million", prompt, num_beams=128)


@pytest.mark.parametrize(
    ("settings", "width", "message"),
    [
        ({}, 8193, "the beam width must be from 1 to 8,192"),
        ({"search_tokens": 9000}, 8192, "must run in the worker.*search_tokens is 9,000"),
        ({"beams": "steps"}, 1025, "more than 1,024 beams must run in the worker"),
    ],
)
def test_a_search_that_is_too_wide_names_its_limit(world, settings, width, message):
    front_end = started(world, tries=world.paths, **settings)
    prompt = {"type": "token", "prompt_token_ids": [5]}
    with refused(message):
        prompt_search(front_end, "million", prompt, num_beams=width)


def test_a_setting_that_vllm_has_renamed_is_never_taken_to_be_off(world):
    config = configure(world)
    assert why_not_in_worker(config) is None
    config.aux_output_config.enable_return_routed_experts = True
    assert why_not_in_worker(config) == "--enable-return-routed-experts"
    config.aux_output_config = SimpleNamespace()
    assert "not known" in why_not_in_worker(config)
    config.parallel_config = SimpleNamespace()
    with refused("does not fit this version of vLLM: .*enable_batch_sharded_sampling"):
        why_no_search(config)


def test_a_forced_route_that_cannot_be_had_stops_the_start(world):
    with refused("cannot be combined with --enable-prompt-embeds"):
        configure(world, {"enable_prompt_embeds": True}, beams="worker")


def run_script(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    return done.stdout + done.stderr


def test_a_config_that_another_process_made_is_enforced(world, tmp_path):
    (tmp_path / "config").write_bytes(pickle.dumps(configure(world, tries=world.paths)))
    code = """
        import pickle, sys
        from vllm import SamplingParams
        from vllm.v1.engine.llm_engine import LLMEngine
        config = pickle.load(open(sys.argv[1], "rb"))  # As Ray would hand it over.
        engine = LLMEngine.from_vllm_config(config)
        engine.add_request("a", "Hi", SamplingParams(max_tokens=30, extra_args={"trie": "long"}))
        while engine.has_unfinished_requests():
            outputs = engine.step()
        print("Answer:", outputs[0].outputs[0].text)
    """
    assert f"Answer: {'x' * 18}\n" in run_script(code, tmp_path / "config")


def test_a_trie_stops_the_start_where_the_config_s_hook_does_not_fit(world):
    code = """
        import sys
        from vllm import LLM
        from vllm.engine.arg_utils import EngineArgs
        from gen_plugins.vllm.compat import ledger
        from tests.rig import llm_options
        (target,) = (each for each in ledger.AT_LOAD if each.path.endswith("create_engine_config"))
        vars(target)["names"] = "renamed"
        settings = {"gen_plugins": {"tries": {"default": sys.argv[2]}}}
        LLM(sys.argv[1], additional_config=settings, **llm_options())
    """
    output = run_script(code, world.model, world.paths["default"])
    assert "InputError: gen_plugins_trie does not fit" in output and "Loading weights" not in output
