"""What programs are written against. Add lines to public_api.txt; never change or remove one."""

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
MODULES = ["", ".text", ".kernels", ".hf", ".vllm"]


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
    from gen_plugins.vllm.frontend.routes import SearchRequest, router

    yield from (f"{method} {route.path}" for route in router.routes for method in route.methods)
    yield from (
        f"/v1/trie/search {name}={f.default!r}" for name, f in SearchRequest.model_fields.items()
    )


def surface():
    entries = (f"{entry.group} {entry.name}" for entry in distribution("gen-plugins").entry_points)
    return sorted({*names(), *commands(), *routes(), *entries})


@pytest.mark.engine
def test_public_names_signatures_flags_and_routes_are_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_the_root_imports_no_engine_and_no_torch():
    code = "import sys, gen_plugins; print({'torch', 'transformers', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
