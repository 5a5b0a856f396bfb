"""Our part of vLLM's `additional_config`, and the limits on what a request may bring."""

import os
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from gen_plugins.errors import InputError, InputTypeError

KEY = "gen_plugins"  # In `additional_config`, and for our own marker in a request's `extra_args`.
DEFAULT, NONE = "default", "none"
ANSWERED = -7  # Stands first in the ids of a beam step that our sampler hook has answered.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")

MAX_BEAM_WIDTH = 1024
MAX_CHOICES = 500_000
MAX_CHOICE_CHARACTERS = 32_000_000
MAX_FILTER_IDS = 1_000_000


@dataclass(frozen=True)
class Settings:
    tries: dict[str, str] = field(default_factory=dict)
    route: str = "auto"
    reload_interval: float = 1.0

    @staticmethod
    def of(additional_config: Any) -> "Settings | None":
        """None unless the trie backend is configured."""
        if not isinstance(additional_config, dict) or KEY not in additional_config:
            return None
        given, known = additional_config[KEY], [each.name for each in fields(Settings)]
        if not isinstance(given, dict) or not isinstance(given.get("tries", {}), dict):
            raise InputTypeError(f'additional_config["{KEY}"] must be {{"tries": {{NAME: FILE}}}}')
        if unknown := sorted(map(str, given.keys() - known)):
            raise InputError(f"{KEY} has no setting {unknown[0]!r}; it has {', '.join(known)}")
        tries = {name: _path(name, path) for name, path in given.get("tries", {}).items()}
        settings = replace(Settings(**given), tries=tries)
        if settings.route not in ("auto", "host", "device"):
            raise InputError(f"route must be 'auto', 'host' or 'device', not {settings.route!r}")
        interval = settings.reload_interval
        if not isinstance(interval, int | float) or not 0 <= interval <= 86_400:
            raise InputError(f"reload_interval must be 0 to 86,400 seconds, not {interval!r}")
        return settings


def _path(name: Any, path: Any) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name) or name == NONE:
        raise InputError(
            f"{name!r} cannot name a trie: use letters, digits, '_', '.' and '-', and not '{NONE}'"
        )
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"the trie {name!r} must be the path of a file, not {path!r:.60}")
    return os.path.abspath(os.path.expanduser(path))
