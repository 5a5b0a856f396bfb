"""What programs are written against. Add lines to public_api.txt; never change or remove one."""

import ast
import dataclasses
import importlib
import inspect
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import typer

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".text", ".kernels", ".hf", ".pytorch", ".vllm"]


def signature(function):
    if not inspect.isroutine(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def names():
    for module in (importlib.import_module(f"gen_plugins{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + signature(value)
            if dataclasses.is_dataclass(value):
                yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
            elif inspect.isclass(value):
                own = {"__init__", "__call__"} if module.__name__.endswith("hf") else set()
                for member in vars(value):
                    if member in own or not member.startswith("_"):
                        yield f"{path}.{member}{signature(getattr(value, member))}"


def commands():
    from gen_plugins.entrypoints.cli import app

    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (
                f"gen-plugins {name} {f}" for f in (*parameter.opts, *parameter.secondary_opts)
            )


def routes():
    from gen_plugins.vllm.frontend.routes import ScoreRequest, SearchRequest, router

    yield from (f"{method} {route.path}" for route in router.routes for method in route.methods)
    for path, body in ("/v1/trie/score", ScoreRequest), ("/v1/trie/search", SearchRequest):
        yield from (f"{path} {name}={f.default!r}" for name, f in body.model_fields.items())


def surface():
    entries = (f"{entry.group} {entry.name}" for entry in distribution("gen-plugins").entry_points)
    return sorted({*names(), *commands(), *routes(), *entries})


@pytest.mark.engine
def test_public_names_signatures_flags_and_routes_are_pinned():
    current, pinned = surface(), PINNED.read_text().splitlines()
    assert not set(current) - set(pinned)
    assert not [line for line in pinned if not any(still_holds(line, each) for each in current)]


def parameters(line):
    """The positional ones in order, each one's default, and whether it takes any others."""
    arguments = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    names = positional + [each.arg for each in arguments.kwonlyargs]
    values = [each and ast.unparse(each) for each in defaults + arguments.kw_defaults]
    return positional, dict(zip(names, values, strict=True)), bool(arguments.kwarg)


def still_holds(old, new):
    """Whether every call that fitted the old line fits the new one, and means the same."""
    if old == new or "(" not in old or old.partition("(")[0] != new.partition("(")[0]:
        return old == new
    (order, given, was_open), (new_order, now, is_open) = parameters(old), parameters(new)
    kept = all(name in now and value in (None, now[name]) for name, value in given.items())
    added = all(value is not None for name, value in now.items() if name not in given)
    return kept and added and new_order[: len(order)] == order and is_open >= was_open


def test_only_an_optional_addition_keeps_a_signature():
    old = "f(a, b=1, *, c=2)"
    assert still_holds(old, "f(a=None, b=1, *, d=3, c=2, **more)")
    broken = "f(a, b=2, *, c=2)", "f(a, b=1)", "f(a, *, b=1, c=2)", "f(a, b=1, *, c=2, d)"
    assert not any(still_holds(old, new) for new in broken)


def test_the_root_imports_no_engine_and_no_torch():
    code = "import sys, gen_plugins; print({'torch', 'transformers', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_the_trie_and_the_kernels_reach_a_trie_s_arrays():
    root = Path(__file__).parents[1]
    sources = (*root.glob("gen_plugins/**/*.py"), *root.glob("entrypoints/**/*.py"))
    users = {path.parent.name for path in sources if "contents_of" in path.read_text()}
    assert users == {"trie", "kernels"}


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    for suffix in MODULES:
        module = importlib.import_module(f"gen_plugins{suffix}")
        for name in module.__all__:
            assert f"::: {module.__name__}.{name}" in page or f"::: gen_plugins.{name}" in page
