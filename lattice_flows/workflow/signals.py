"""Stopping a command on a signal, at its time limit, or when another rank fails."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from lattice_flows.device.ranks import Ranks
from lattice_flows.workflow.job import Interrupted, Job

_GRACE_SECONDS, _POLL_SECONDS = 7, 0.2  # so that a command ends within 10 s of a signal
_STOP, _FAILURE, _STOPPED, _FINISHED = "stop", "failure", "stopped", "finished"
"""The notes: that a rank was told to stop, why one failed, why rank 0 stopped early, and that it finished."""


def supervised[T](work: Callable[[], T], job: Job, ranks: Ranks) -> T:
    """Do the work in another thread, and on SIGTERM, SIGUSR1, Ctrl-C or the time limit, ask it to save and stop.

    A compilation or a long copy cannot be asked, so after a few seconds this raises `Interrupted` regardless, and
    the caller must end the process. That is safe, since every file is whole or absent. All ranks end as rank 0
    does, unless one of them fails.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda *_: job.stop.set())
    outcome: Future[T] = Future()

    def target() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    notes = _watch(outcome, job, ranks)
    ranks.leave()
    if outcome.done() and _failure(outcome):
        return outcome.result()
    if _FAILURE in notes:
        raise OSError(notes[_FAILURE])
    if _STOPPED in notes:
        raise Interrupted(notes[_STOPPED])
    return outcome.result() if ranks.rank == 0 else None  # type: ignore[return-value]


def _watch(outcome: Future, job: Job, ranks: Ranks) -> dict[str, str]:
    """Pass notes between the ranks until one has failed or rank 0 has ended, and return them."""
    deadline = float("inf")
    while not (notes := ranks.notes()).keys() & {_FAILURE, _STOPPED, _FINISHED}:
        if outcome.done():
            time.sleep(_POLL_SECONDS)
        wait([outcome], _POLL_SECONDS)
        if job.expired or _STOP in notes:
            job.stop.set()
            ranks.post(_STOP)
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if outcome.done() and (error := _failure(outcome)):
            ranks.post(_FAILURE, f"rank {ranks.rank} failed: {str(error).partition('\n')[0] or type(error).__name__}")
        elif outcome.done() and ranks.rank == 0:
            ranks.post(_STOPPED if outcome.exception() else _FINISHED, str(outcome.exception() or "yes"))
        elif time.monotonic() > deadline and ranks.rank == 0:
            ranks.post(_STOPPED, "stopped while busy, with all work up to the last checkpoint kept")
    return notes


def _failure(outcome: Future) -> BaseException | None:
    return None if isinstance(outcome.exception(), Interrupted) else outcome.exception()
