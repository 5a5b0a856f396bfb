"""What a trie file remembers of its build, so that an update is read and spelled alike."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from gen_plugins.catalog.options import Options, flag
from gen_plugins.errors import GenPluginsError, InputError

_DEFAULTS = vars(Options())
_AROUND = ("prefix", "suffix", "mid_text", "prefix_ids", "suffix_ids")


@dataclass(frozen=True)
class Record:
    """One build. Its `options.kind` is None if the items were given as token ids, in Python."""

    options: Options = field(default_factory=Options)
    tokenizer: str = ""  # Its Hub name or absolute path, if it has one.
    extension: str = ""  # Of the catalog file.
    notations: dict[str, str] = field(default_factory=dict)  # See `AttributeTypes`.
    numbered: bool = False  # The ids are row numbers, because none were given.

    def as_dict(self) -> dict[str, Any]:
        """All that differs from the defaults, with the options under their keywords."""
        options = {name: v for name, v in vars(self.options).items() if v != _DEFAULTS[name]}
        return options | {name: v for name, v in vars(self).items() if v and name != "options"}

    def as_json(self) -> str:
        return json.dumps(self.as_dict())

    @staticmethod
    def from_json(text: str) -> "Record | None":
        """None if a file has no record, or one that this release cannot read."""
        try:
            stored = json.loads(text)
            own = {each.name: stored[each.name] for each in fields(Record) if each.name in stored}
            record = Record(Options.among(_DEFAULTS | stored), **own)
            texts = record.tokenizer, record.extension, *record.notations.values()
        except (AttributeError, GenPluginsError, RecursionError, TypeError, ValueError):
            return None
        return record if all(isinstance(each, str) for each in texts) else None


def check_spelled_alike(old: Options, new: Options, whose: str) -> None:
    """Refuse to mix items that were spelled in two ways. `whose` names the new ones."""
    if old.kind is None or new.kind is None:
        return
    names = [*_AROUND, *(("template", "offsets") if old.kind == new.kind == "ids" else ())]
    names += ["kind"] if "text" in (old.kind, new.kind) else []
    for name in names:
        was, now = getattr(old, name), getattr(new, name)
        if (set(was) != set(now)) if name == "prefix" else (was != now):
            raise InputError(
                f"the trie's items were spelled with {as_flags({name: was})}, and {whose} with "
                f"{as_flags({name: now})}. To change the spelling, build the whole catalog again"
            )


def as_flags(options: Mapping[str, Any]) -> str:
    """Options as one would type them, such as `--prefix ' ' --no-header`."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name in ("offsets", "prefix_ids", "suffix_ids") and value:
            words.append(f"{flag(name)} {','.join(map(str, value))}")
        else:
            each = value if isinstance(value, list) else [value]
            words += [f"{flag(name)} {one!r}" for one in each] or [f"no {flag(name)}"]
    return " ".join(words)
