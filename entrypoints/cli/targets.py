"""Finds the items that a case's target names: by id, by text, or by tokens."""

from dataclasses import replace
from typing import Any

from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.tokens import Converter
from gen_plugins.errors import InputError
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie.trie import record_of

from .jobs import Jobs
from .lines import ids_in_cell


class Targets:
    """A target that is no id is spelled as the catalog was, or else is taken as it stands."""

    def __init__(self, jobs: Jobs) -> None:
        self._catalog, self._eos = jobs.catalog, jobs.model.eos_token_ids()
        encoder = None if jobs.tokenizer is None else Encoder(jobs.tokenizer)
        built = record.options if (record := record_of(jobs.catalog)) else Options()
        ways = [built] if built.kind and (encoder or not built.templates) else []
        ways += [replace(built, kind="tokens", template=(), offsets=()), Options(kind="ids")]
        ways += [Options(kind="text", prefix=["", " "])]
        self._converters = [Converter(way, encoder, Account()) for way in ways]

    def find(self, target: Any) -> dict[str, list[str]]:
        """For each of a line's targets, the ids of its items: none if the catalog lacks it."""
        if target in (None, "", []):
            raise InputError("give target: an item's id, text or tokens, or a list of those")
        if not isinstance(target, list):
            ids = self._items(target)
            listed = ids_in_cell(target) if isinstance(target, str) else [target]
            if ids or listed == [target]:
                return {(ids or [str(target)])[0]: ids}
            return self.find(listed)
        # Several numbers are one item's tokens if they spell one, and otherwise a list of ids.
        are_ids = all(
            isinstance(each, str) and not each.isdecimal() and self._is_id(each) for each in target
        )
        if len(target) > 1 and not are_ids and (ids := self._spelled(target)):
            return {ids[0]: ids}
        found = [(each, self._items(each)) for each in target]
        return {(ids or [str(each)])[0]: ids for each, ids in found}

    def _is_id(self, target: Any) -> bool:
        as_ids([target], "target")
        return bool(self._catalog.sequences(target))

    def _items(self, target: Any) -> list[str]:
        if isinstance(target, list):
            return self._spelled(target)
        if type(target) is float and target.is_integer() and abs(target) < 2**53:
            target = int(target)  # pandas makes floats of a column of integers that had a gap.
        text = str(target)
        for name in dict.fromkeys([target, text.strip(), text.strip().removesuffix(".0")]):
            if self._is_id(name):
                return [str(name)]
        return self._spelled(text) or self._spelled(text.strip())

    def _spelled(self, target: Any) -> list[str]:
        """The ids of the items with this text, or with these tokens or codes."""
        forms = [target]
        if isinstance(target, list) and target and target[-1] in self._eos:
            forms.append(target[:-1])
        for converter in self._converters:
            if converter.kind == "ids" and isinstance(target, str) and target.strip().isdecimal():
                continue  # A lone number is an id.
            for tokens in (each for form in forms for each in converter.spellings_of(form)):
                if ids := self._catalog.lookup(tokens):
                    return list(map(str, ids))
        return []
