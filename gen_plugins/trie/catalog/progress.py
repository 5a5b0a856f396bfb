"""The progress bar of a build."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[
    [str, float | None], None
]  # A stage, and how much of it is done if that is known.


@contextmanager
def progress_bar(*, shown: bool) -> Iterator[Report]:
    """On standard error, where that is a terminal or a notebook."""
    if not shown:
        yield lambda stage, done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        known, unknown = bar.add_task("", visible=False), bar.add_task("Starting", total=None)

        def report(stage: str, done: float | None) -> None:
            bar.update(
                known, description=stage, completed=99 * (done or 0), visible=done is not None
            )
            bar.update(unknown, description=stage, visible=done is None)

        yield report
