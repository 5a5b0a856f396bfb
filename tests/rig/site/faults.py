"""Faults that a test can cause inside a server, by the variables that `install` reads."""

import functools
import inspect
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

HELD = "This list's build waits"  # As the first string of a choice.
HELD_WHERE = {"price": {"$lt": 0.4321}}  # A worker waits before it works this filter out.
CURSED_LENGTH = 13  # Attention after a prompt of this length raises, on the second rank alone.


def install():
    if folder := os.environ.get("RIG_FAULTS"):
        _on_request(folder)
    if os.environ.get("RIG_WRONG_ANCESTORS"):
        _wrong_ancestors()
    if folder := os.environ.get("RIG_NEW_KEYWORD"):
        _new_keyword(folder)


def _wrong_ancestors():
    """Nodes swap their first ancestors."""
    from gen_plugins.runtime.slots import Slots

    assign = Slots.assign

    def shifted(slots, places):
        paths = assign(slots, places).copy()
        paths[places.depths > 1, 0] = paths[places.depths > 1, 0][::-1]
        return paths

    Slots.assign = shifted


def _new_keyword(folder):
    """Each function that we wrap gains a keyword, as in a new release, and is called with it.

    A target leaves a file in the folder when the keyword reaches it, and raises if it does not.
    """
    from gen_plugins.vllm.compat import hooks

    wrap = hooks.wrap

    def wrap_with_keyword(target, wrapper, subclass=None):
        owner, name, found = target.find()
        owner, found = (subclass, getattr(subclass, name)) if subclass else (owner, found)
        if not hasattr(getattr(found, "__func__", found), "takes_novel"):
            setattr(owner, name, _taking_novel(found, Path(folder, str(target))))
        wrap(target, wrapper, subclass)
        wrap(
            target,
            lambda original, *args, **kwargs: original(*args, **kwargs | {"novel": 7}),
            subclass,
        )

    hooks.wrap = wrap_with_keyword


def _taking_novel(found, note):
    stock = getattr(found, "__func__", found)

    @functools.wraps(stock)
    def newer(*args, novel, **kwargs):
        note.touch()
        return stock(*args, **kwargs)

    signature = inspect.signature(stock)
    parameters = [
        *signature.parameters.values(),
        inspect.Parameter("novel", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
    newer.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))
    newer.takes_novel = True
    return type(found)(newer) if isinstance(found, classmethod | staticmethod) else newer


def _on_request(folder):
    from gen_plugins.kernels.attention import torch_twin
    from gen_plugins.vllm.catalogs.choices import ChoiceBuilder
    from gen_plugins.vllm.catalogs.recipes import RecipeBook

    build, attend = ChoiceBuilder.build, torch_twin.attend
    matching = RecipeBook.matching

    def hold():
        Path(folder, "held").touch()
        _wait(lambda: not Path(folder, "held").exists())

    def held(builder, strings):
        if strings[0] == HELD:
            hold()
        return build(builder, strings)

    def held_filter(book, recipe):
        if recipe.where == json.dumps(HELD_WHERE):
            hold()
        return matching(book, recipe)

    def cursed(queries, layer, tree, out):
        from vllm.distributed import get_tp_group

        if get_tp_group().rank_in_group and any(span.end == CURSED_LENGTH for span in tree.spans):
            raise MemoryError("cursed")
        attend(queries, layer, tree, out)

    ChoiceBuilder.build, torch_twin.attend = held, cursed
    RecipeBook.matching = held_filter


@contextmanager
def held_build(folder):
    """Yields a function that waits for work on `HELD` or `HELD_WHERE`, which the block holds up."""
    try:
        yield lambda: _wait(Path(folder, "held").exists)
    finally:
        Path(folder, "held").unlink(missing_ok=True)


def _wait(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
