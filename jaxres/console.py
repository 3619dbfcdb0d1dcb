"""What jaxres tells the user while it works. All of it goes to standard error."""

import contextlib
import contextvars
import re
import sys
import time
from collections.abc import Callable, Iterator

_quiet = contextvars.ContextVar("quiet", default=False)
_recorded = contextvars.ContextVar[list[str] | None]("recorded", default=None)
_said: set[str] = set()
_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def quiet(enabled: bool = True) -> Iterator[None]:
    """Silences notices and progress inside the block."""
    token = _quiet.set(enabled or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Collects the notices of the block, quiet or not."""
    notices: list[str] = []
    token = _recorded.set(notices)
    try:
        yield notices
    finally:
        _recorded.reset(token)


def printable(text: str) -> str:
    """Escapes control characters, so that a class or file name cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def say(message: str) -> None:
    """Prints a notice."""
    if (notices := _recorded.get()) is not None:
        notices.append(printable(message))
    if not _quiet.get():
        print(printable(message), file=sys.stderr, flush=True)


def say_once(message: str) -> None:
    """Prints a notice that this process has not printed before."""
    if message not in _said and not _quiet.get():
        _said.add(message)
        say(message)


def clock(seconds: float) -> str:
    """Formats a duration as M:SS or H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextlib.contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Shows progress through `total` images: a bar on a terminal, plain lines elsewhere.

    Yields:
        A function to call with the images done so far and a note. The speed is measured from its
        first call, so that compilation does not count.
    """
    first: tuple[float, int] | None = None

    def status(count: int, note: str) -> str:
        nonlocal first
        now = time.monotonic()
        first = first or (now, count)
        if count == first[1]:
            return note
        rate = (count - first[1]) / max(now - first[0], 1e-9)
        left = f"{clock(max(total - count, 0) / rate)} left" if total else ""
        return f"{note}  {rate:.1f} images/s  {left}".strip()

    if sys.stderr.isatty() and not _quiet.get():
        from rich import console
        from rich import progress as bars

        columns = (title, bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False))
        with bars.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task("compiling", total=total, completed=done)
            yield lambda count, note: bar.update(task, completed=count, description=status(count, note))
        return

    printed = time.monotonic()

    def print_line(count: int, note: str) -> None:
        nonlocal printed
        line = status(count, note)
        due = time.monotonic() - printed >= _SECONDS_BETWEEN_LINES or (count == total and bool(note))
        if due and line:
            printed = time.monotonic()
            say(f"{title} {f'{count / total:4.0%}' if total else f'{count:,}'}  {line}")

    yield print_line
