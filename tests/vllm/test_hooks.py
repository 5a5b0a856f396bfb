"""The ledger fits the installed vLLM, and wrapping is safe."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gen_plugins
from gen_plugins import internals
from gen_plugins.internals import Calls, Reads, misfit
from gen_plugins.switches import disabled
from gen_plugins.vllm import compat
from gen_plugins.vllm.compat import hooks, ledger
from gen_plugins.vllm.compat.hooks import Wraps
from tests.rig import use_cpu


@pytest.mark.engine
@pytest.mark.parametrize("plugin", ledger.LEDGER)
def test_each_target_fits_the_installed_vllm(plugin):
    use_cpu()
    assert ledger.misfit(plugin, deep=True) is None


@pytest.mark.engine
def test_each_wrapper_names_only_leading_parameters_of_its_target_and_takes_any_others():
    use_cpu()
    for target in (each for part in ledger.LEDGER.values() for each in part):
        if isinstance(target, Wraps) and target.exists():
            found = target.find()[2]
            theirs = list(inspect.signature(getattr(found, "__func__", found)).parameters)
            _, *named, rest, keywords = inspect.signature(target.wrapper()).parameters.values()
            assert (rest.kind, keywords.kind) == (rest.VAR_POSITIONAL, rest.VAR_KEYWORD), target
            skip = theirs[0] in ("self", "cls")
            assert [each.name for each in named[skip:]] == theirs[skip : len(named)], target


def test_whatever_is_imported_from_vllm_is_in_the_ledger_and_nothing_else_is():
    root, taken = Path(gen_plugins.__file__).parents[1], set()
    for path in (*root.glob("gen_plugins/**/*.py*"), *root.glob("entrypoints/**/*.py")):
        if path.suffix in (".py", ".pyx"):
            text = path.read_text()
            assert not re.search(r"^\s*(from|import) vllm\b|import_module\(.vllm", text, re.M), path
            for names in re.findall(
                r"^\s*from gen_plugins.vllm.compat import (\([^)]*|.*)", text, re.M
            ):
                taken.update(re.findall(r"\w+", names.partition(" as ")[0]))
            taken.update(re.findall(r"[ (]compat\.(\w+)", text))
    assert taken - set(compat._OURS) == set(ledger.IMPORTS)
    with pytest.raises(ImportError):
        from gen_plugins.vllm.compat import PoolingParams  # noqa: F401


def test_only_a_deep_check_scans_bytecode(monkeypatch):
    monkeypatch.setattr(internals, "dis", None)
    assert misfit([Reads("json", "JSONDecoder", "lost")]) is None
    assert "is missing" in misfit([Reads("json", "Lost")])


def test_the_ledger_and_the_entry_points_import_no_engine():
    code = (
        "import sys, gen_plugins.entrypoints.vllm_plugins, gen_plugins.text;"
        "print({'vllm', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


class Subject:
    def method(self, value):
        return value

    @classmethod
    def of_class(cls, value):
        return value

    @staticmethod
    def static(value):
        return value


@pytest.fixture
def module(monkeypatch):
    """A fresh module to wrap things in."""
    module = type(sys)("subject")
    module.Subject = type("Subject", (), dict(vars(Subject)))
    module.function = lambda value: value
    monkeypatch.setitem(sys.modules, "subject", module)
    return module


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def plus_one(original, *args, **kwargs):
    return 1 + original(*args, **kwargs)


@pytest.mark.parametrize("name", ["method", "of_class", "static", "function"])
def test_wrappers_nest_and_apply_once(module, name):
    target = Calls("subject", name if name == "function" else f"Subject.{name}", "value")
    for wrapper in (doubled, plus_one, doubled, plus_one):
        hooks.wrap(target, wrapper)
    call = getattr(module if name == "function" else module.Subject(), name)
    assert call(5) == call(value=5) == 11
    assert misfit([target]) is None


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (Calls("no_such_module", "f"), "no_such_module.f is missing"),
        (Calls("subject", "Subject.gone"), "subject.Subject.gone is missing"),
        (Calls("subject", "Subject.method", "other"), "takes (value), not (other)"),
        (Reads("json", "JSONDecoder", "decode strict lost"), "json.JSONDecoder has no lost"),
        (Calls("subject", "function", "value more", optional=True), "not (value, more)"),
    ],
)
def test_a_misfit_is_named(module, target, reason):
    assert reason in misfit([target], deep=True)


def test_an_optional_target_may_be_missing(module):
    target = Wraps("subject", "gone", optional=True, by="nowhere:nothing")
    hooks.install([target])
    assert misfit([target]) is None
    assert not hasattr(module, "gone")


def test_the_disable_list(monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "gen_plugins_trie, Token_Text")
    assert [disabled(name) for name in ("trie", "token_text", "detokenizer")] == [1, 1, 0]
