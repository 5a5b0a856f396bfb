"""GEN_PLUGINS_DISABLE, which turns off a plugin or a fast path."""

import os


def disabled(name: str) -> bool:
    """Whether the variable lists `name`, with or without a `gen_plugins_` prefix."""
    names = os.environ.get("GEN_PLUGINS_DISABLE", "").lower().replace(",", " ").split()
    return name in (each.removeprefix("gen_plugins_") for each in names)
