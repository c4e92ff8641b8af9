"""What a user waits for: starting, refusing, stopping, writing and analyzing, at the usual size and ten times that."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyerrors
from common import CLI, heading, row, run, shipped, timed

import lattice_flows as lf


def best_of_three(function):
    def once():
        start = time.monotonic()
        function()
        return time.monotonic() - start

    return min(once() for _ in range(3))


def to_stop(*words, after):
    """The seconds from SIGTERM to the exit."""
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([*CLI, "run", *words, "--out", folder], stderr=subprocess.PIPE, text=True)
        next(line for line in process.stderr if line.startswith(after))
        time.sleep(1)
        process.send_signal(signal.SIGTERM)
        start = time.monotonic()
        assert process.wait() == 75
        return time.monotonic() - start


def with_pyerrors(series):
    pyerrors.Obs(list(series), [f"e|r{k}" for k in range(len(series))]).gamma_method()


run(*shipped("phi4-20"))
heading("Wait", "Seconds")
row("A repeated command, until it samples", f"{min(run(*shipped('phi4-20')).until('sampling') for _ in range(3)):.1f}")
refused = [*CLI, "run", "phi4-20", "train.start_from=phi4-32", "train.steps=0", "--out", "unused"]
row("Refusing an unsuitable model", f"{best_of_three(lambda: subprocess.run(refused, capture_output=True)):.1f}")
row("SIGTERM while sampling", f"{to_stop(*shipped('phi4-20'), 'sample.draws=1e7', after='sampling'):.1f}")
row("SIGTERM while compiling", f"{to_stop('phi4-20', 'theory.shape=[22,26]', after='compiling'):.1f}")

heading("20×20", "File, GB", "Sampling, s", "Its memory, GB", "`analyze`, s", "Its memory, GB")
for words in (["sample.draws=1e5"], ["sample.draws=1e6"], ["sample.draws=1e6", "sample.thin=1"], ["sample.draws=1e7"]):
    with tempfile.TemporaryDirectory() as folder:
        job, file = run(*shipped("phi4-20"), *words, out=folder), Path(folder) / "ensemble.h5"
        analysis, seconds = timed(*CLI, "analyze", folder), job.json["diagnostics"]["sampling_seconds"]
        numbers = file.stat().st_size / 1e9, seconds, job.gigabytes, analysis.seconds, analysis.gigabytes
        row(" ".join(f"`{word}`" for word in words), *(f"{number:.3g}" for number in numbers))

heading("A million points", "Our estimator, s", "pyerrors, s", "Ratio")
noise = np.random.default_rng(0).normal(size=10**6)
for chains, memory in [(32, 1), (1, 1), (32, 100)]:
    series = np.convolve(noise, np.ones(memory), "same").reshape(chains, -1)
    ours, theirs = (best_of_three(lambda f=f, x=series: f(x)) for f in (lf.estimate_series, with_pyerrors))
    row(f"{chains} chains, tau_int {memory / 2:g}", f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}")
