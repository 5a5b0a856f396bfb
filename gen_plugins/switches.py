"""GEN_PLUGINS_DISABLE turns off a plugin or a fast path, and GEN_PLUGINS_ENABLE turns one on."""

import os


def disabled(name: str) -> bool:
    """Whether GEN_PLUGINS_DISABLE lists `name`, with or without a `gen_plugins_` prefix."""
    return _lists("GEN_PLUGINS_DISABLE", name)


def enabled(name: str) -> bool:
    """Whether GEN_PLUGINS_ENABLE lists `name`, a path that is off by default."""
    return _lists("GEN_PLUGINS_ENABLE", name)


def _lists(variable: str, name: str) -> bool:
    names = os.environ.get(variable, "").lower().replace(",", " ").split()
    return name in (each.removeprefix("gen_plugins_") for each in names)
