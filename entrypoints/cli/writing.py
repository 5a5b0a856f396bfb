"""What the commands that write a trie file share."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from gen_plugins.errors import InputError, file_errors


def check_output(output: Path, source: Path, what: str) -> None:
    """Fails now, and not after the long work. `source` is an input, which errors call `what`."""
    with file_errors("write", output):
        if output.exists():
            if os.path.exists(source) and output.samefile(source):
                raise InputError(f"the output {output} would overwrite {what}")
            if not output.is_file():
                raise OSError("it is not a regular file")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(output))).close()


@contextmanager
def changing(path: Path) -> Iterator[None]:
    """Makes the commands that change a file take turns, so that none undoes another's work.

    The lock is on a hidden file beside it, because saving replaces the file itself. A file that
    does not exist yet has nothing to lose, and gets none.
    """
    target = Path(os.path.realpath(path))
    with ExitStack() as stack:
        if target.exists():
            from filelock import FileLock, Timeout

            # Whoever may replace the trie must be able to open its lock, whichever user made that.
            lock = FileLock(target.with_name(f".{target.name[:50]}.lock"), mode=0o666)
            with file_errors("lock", path):
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    echo(f"Waiting for another command that is changing {path}", err=True)
                    stack.enter_context(lock)
        yield


def echo(text: str, *, err: bool = False) -> None:
    """Prints text that may hold a file name which is not valid Unicode."""
    typer.echo(text.encode(errors="backslashreplace"), err=err)


def print_summary(title: str, figures: Iterable[tuple[str, str]]) -> None:
    """Prints a title, and under it each name with its value."""
    echo("\n".join([title, *(f"  {name:<14}{value}" for name, value in figures)]))
