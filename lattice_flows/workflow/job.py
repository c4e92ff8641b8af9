"""The circumstances of a run: when it must save, when it must stop, and how it shows its progress."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_LOG_SECONDS = 15  # between lines of progress, where there is no terminal for a bar


class Interrupted(Exception):
    """The run saved its work and stopped early. The same call resumes it."""


@dataclass
class Job:
    """`time_limit` is in seconds from now. Setting `stop`, from any thread, makes the run save and stop."""

    progress: bool = True
    time_limit: float | None = None
    leader: bool = True  # the one process that reports, and writes all but the others' shares of the draws
    stop: threading.Event = field(default_factory=threading.Event)
    started: float = field(default_factory=time.monotonic)

    @property
    def expired(self) -> bool:
        limit = math.inf if self.time_limit is None else self.time_limit
        return self.stop.is_set() or time.monotonic() - self.started > limit

    def say(self, text: str) -> None:
        if self.progress and self.leader:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def meter(self, title: str) -> Iterator[Callable[[int, int | None, str], None]]:
        """Yield a function of (done, total, remark) that moves a bar, or now and then logs a line."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        if self.progress and self.leader and (sys.stderr.isatty() or console.is_jupyter):
            columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
            with Progress(*columns, console=console, refresh_per_second=4) as bar:
                task = bar.add_task("", total=None)
                yield lambda done, total, remark: bar.update(task, completed=done, total=total, description=remark)
            return
        last = -math.inf

        def log(done: int, total: int | None, remark: str) -> None:
            nonlocal last
            if time.monotonic() - last > _LOG_SECONDS or done == total:
                last = time.monotonic()
                self.say(f"{title} {done:,}/{f'{total:,}' if total else '?'}  {remark}".rstrip())

        yield log


class Clock:
    """Times one stage across restarts, and tells it when to save."""

    def __init__(self, job: Job, earlier_seconds: float = 0.0) -> None:
        self._job, self._saved = job, time.monotonic()
        self._origin = self._saved - earlier_seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def poll(self, *, full: bool = False) -> tuple[bool, bool]:
        """Return whether to save and whether to stop. All processes ask together, and get one answer."""
        from lattice_flows.device.mesh import anywhere

        # A kill may lose 5 s or a tenth of the work, and never a minute; these leave time for the saving itself.
        due = full or time.monotonic() - self._saved > min(max(self.seconds / 14, 3), 45)
        save, stop = anywhere(due, self._job.expired)
        if save:
            self._saved = time.monotonic()
        return save or stop, stop
