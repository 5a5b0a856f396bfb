"""The ledger fits the installed vLLM, and wrapping is safe."""

import subprocess
import sys

import pytest

from gen_plugins.switches import disabled
from gen_plugins.vllm import hooks
from gen_plugins.vllm.hooks import Target
from tests.rig import use_cpu


@pytest.mark.engine
@pytest.mark.parametrize("plugin", hooks.LEDGER)
def test_each_target_fits_the_installed_vllm(plugin):
    use_cpu()
    assert hooks.misfit(plugin) is None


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
def test_wrappers_nest_and_apply_once(module, monkeypatch, name):
    target = Target("subject", name if name == "function" else f"Subject.{name}", "value")
    for wrapper in (doubled, plus_one, doubled, plus_one):
        hooks.wrap(target, wrapper)
    call = getattr(module if name == "function" else module.Subject(), name)
    assert call(5) == call(value=5) == 11
    monkeypatch.setitem(hooks.LEDGER, "test", (target,))
    assert hooks.misfit("test") is None


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (Target("no_such_module", "f"), "no_such_module.f is missing"),
        (Target("subject", "Subject.gone"), "subject.Subject.gone is missing"),
        (Target("subject", "Subject.method", "other"), "takes (value), not (other)"),
        (Target("subject", "function", "value more", optional=True), "not (value, more)"),
    ],
)
def test_a_misfit_is_named(module, monkeypatch, target, reason):
    monkeypatch.setitem(hooks.LEDGER, "test", (target,))
    assert reason in hooks.misfit("test")


def test_an_optional_target_may_be_missing(module, monkeypatch):
    target = Target("subject", "gone", optional=True)
    monkeypatch.setitem(hooks.LEDGER, "test", (target,))
    hooks.wrap(target, doubled)
    assert hooks.misfit("test") is None
    assert not hasattr(module, "gone")


def test_the_disable_list(monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "gen_plugins_trie, Token_Text")
    assert [disabled(name) for name in ("trie", "token_text", "detokenizer")] == [1, 1, 0]
