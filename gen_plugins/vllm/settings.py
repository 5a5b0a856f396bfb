"""Our part of vLLM's `additional_config`."""

import os
import re
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from gen_plugins.beam.options import SearchOptions, check_count
from gen_plugins.errors import InputError, InputTypeError

KEY = "gen_plugins"
MAX_BEAMS = 8192

DEFAULT = "default"  # The trie of a request that names none.
NONE = "none"  # What a request names to have no trie.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


_CHOICES = {
    "route": ("auto", "host", "device"),
    "beams": ("auto", "worker", "steps"),
    "attention": ("auto", "triton", "torch"),
    "routes": (False, True),
}


@dataclass(frozen=True)
class Settings:
    tries: dict[str, str] = field(default_factory=dict)
    reload_interval: float = 1.0
    routes: bool = False
    route: str = "auto"
    beams: str = "auto"
    attention: str = "auto"
    search_tokens: int = 65_536
    search_memory: float | None = None

    @staticmethod
    def parse(given: Any) -> "Settings":
        known = [each.name for each in fields(Settings)]
        if not isinstance(given, dict) or not isinstance(given.get("tries", {}), dict):
            raise InputTypeError(f'additional_config["{KEY}"] must be {{"tries": {{NAME: FILE}}}}')
        if unknown := sorted(map(str, given.keys() - known)):
            raise InputError(f"{KEY} has no setting {unknown[0]!r}; it has {', '.join(known)}")
        tries = {name: _path(name, path) for name, path in given.get("tries", {}).items()}
        settings = replace(Settings(**given), tries=tries)
        for name, choices in _CHOICES.items():
            if (value := getattr(settings, name)) not in choices:
                listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
                raise InputError(f"{name} must be {listed}, not {value!r:.60}")
        _check_range("reload_interval", settings.reload_interval, 86_400, "seconds")
        if settings.search_memory is not None:
            _check_range("search_memory", settings.search_memory, 1024, "GiB")
        check_count("search_tokens", settings.search_tokens)
        return settings


def check_widths(options: SearchOptions) -> None:
    widest = max(options.num_beams, *options.beam_widths or (1,))
    check_count("the beam width", widest, high=MAX_BEAMS)


def _check_range(name: str, value: Any, most: int, unit: str) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise InputError(f"{name} must be 0 to {most:,} {unit}, not {value!r:.60}")


def _path(name: Any, path: Any) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name) or name == NONE:
        raise InputError(
            f"{name!r} cannot name a trie: use letters, digits, '_', '.' and '-', and not '{NONE}'"
        )
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"the trie {name!r} must be the path of a file, not {path!r:.60}")
    return os.path.abspath(os.path.expanduser(path))
