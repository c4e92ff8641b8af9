"""Stopping a command on a signal or at its time limit."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future

from lattice_flows.workflow.job import Interrupted, Job

_GRACE_SECONDS = 7


def supervised[T](work: Callable[[], T], job: Job) -> T:
    """Do the work in another thread, and on SIGTERM, SIGUSR1, Ctrl-C or the time limit, ask it to save and stop.

    A compilation or a long copy cannot be asked, so after a few seconds this raises `Interrupted` regardless, and
    the caller must end the process. That is safe, since every file is whole or absent.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda *_: job.stop.set())
    outcome: Future[T] = Future()

    def target() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=target, daemon=True)
    worker.start()
    while worker.is_alive() and not job.expired:
        worker.join(0.2)
    worker.join(_GRACE_SECONDS)
    if not outcome.done():
        raise Interrupted("stopped while busy, with all work up to the last checkpoint kept")
    return outcome.result()
