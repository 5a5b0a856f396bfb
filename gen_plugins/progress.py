"""The progress bar of a build or a search."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A stage, and how much of it is done if that is known.
Report = Callable[[str, float | None], None]


@contextmanager
def progress_bar(*, shown: bool) -> Iterator[Report]:
    """Show a bar on standard error, if that is a terminal or a notebook."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    console = Console(stderr=True)
    hidden = not (shown and (console.is_terminal or console.is_jupyter))
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        known, unknown = bar.add_task("", visible=False), bar.add_task("Starting", total=None)

        def report(stage: str, done: float | None) -> None:
            bar.update(
                known, description=stage, completed=99 * (done or 0), visible=done is not None
            )
            bar.update(unknown, description=stage, visible=done is None)

        yield report
