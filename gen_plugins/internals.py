"""Describes what we rely on inside an engine, and finds what has moved in the installed release.

Making an entry imports nothing. Checking it imports its module.
"""

import dis
import functools
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Entry:
    module: str
    path: str
    names: str = ""  # Separated by spaces. Each kind of entry says what they are.
    optional: bool = False  # A supported release may lack it. If it is there, it must fit.

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def find(self) -> tuple[Any, str, Any]:
        """Its class or module, its name there, and its unbound value."""
        *parents, name = self.path.split(".")
        owner = functools.reduce(getattr, parents, importlib.import_module(self.module))
        return owner, name, inspect.getattr_static(owner, name)

    def exists(self) -> bool:
        try:
            self.find()
        except (ImportError, AttributeError):
            return False
        return True

    def misfit(self, *, deep: bool = False) -> str | None:
        """Why it does not fit, or None. Only a `deep` look checks the attributes of a class."""
        try:
            found = self.find()[2]
            return None if isinstance(self, Reads) and not deep else self._compare(found)
        except (ImportError, AttributeError) as error:
            return None if self.optional else f"{self} is missing ({error})"
        except Exception as error:  # Importing an unknown release can raise anything.
            return f"{self} cannot be inspected ({error!r})"

    def _compare(self, found: Any) -> str | None:
        return None  # It only has to exist.


class Imports(Entry):
    """A name that we import. `path` is that name."""

    def find(self) -> tuple[Any, str, Any]:
        module = importlib.import_module(self.module)  # It may make its names on demand.
        return module, self.path, getattr(module, self.path)


def imports(module: str, names: str) -> Iterator[Imports]:
    return (Imports(module, name) for name in names.split())


class Calls(Entry):
    """A function. `names` are the leading parameters that we rely on, without `self` or `cls`."""

    def _compare(self, found: Any) -> str | None:
        actual = list(inspect.signature(getattr(found, "__func__", found)).parameters)
        if actual[:1] in (["self"], ["cls"]):
            del actual[0]
        expected = self.names.split()
        if actual[: len(expected)] != expected:
            return f"{self} takes ({', '.join(actual)}), not ({', '.join(expected)})"
        return None


class Reads(Entry):
    """A class. `names` are the attributes of its objects that we read or set.

    Finding those takes a scan of the class's bytecode, so it is left to the tests and `doctor`.
    """

    def _compare(self, found: Any) -> str | None:
        missing = set(self.names.split()).difference(dir(found), *map(_declared, found.__mro__))
        return f"{self} has no {', '.join(sorted(missing))}" if missing else None


class Registers(Reads):
    """The same, for attributes that its module sets by their names, as `register_buffer` does."""

    def _compare(self, found: Any) -> str | None:
        missing, waiting = set(self.names.split()), _nested(_code_of(found.__module__))
        while waiting:
            waiting += _nested(code := waiting.pop())
            missing -= {*code.co_consts}
        return f"{self} has no {', '.join(sorted(missing))}" if missing else None


def _declared(kind: type) -> set[str]:
    """The fields of a class, and whatever its methods assign to.

    They are read from its module's code, since another plugin may have replaced a method.
    """
    names = set(inspect.get_annotations(kind))
    waiting = [code for code in _nested(_code_of(kind.__module__)) if code.co_name == kind.__name__]
    while waiting:
        waiting += _nested(code := waiting.pop())
        names |= {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"}
    return names


@functools.cache
def _code_of(module: str) -> CodeType | None:
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return loader.get_code(module) if hasattr(loader, "get_code") else None  # type: ignore[union-attr]


def _nested(code: CodeType | None) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)] if code else []


def misfit(entries: Iterable[Entry], *, deep: bool = False) -> str | None:
    """Why the entries do not fit the installed engine, or None if they all do."""
    return "; ".join(filter(None, (entry.misfit(deep=deep) for entry in entries))) or None
