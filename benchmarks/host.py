"""The draws a second that one process writes, joins and analyzes, with a device that takes no time.

The device is replaced by a few calls' real draws, which are replayed. The files lie in memory, so no disk is waited for.
"""

import argparse
import itertools
import tempfile
import time
from unittest import mock

from common import heading, row

import lattice_flows as lf
from lattice_flows.sampling.sampler import Sampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--draws", type=int, default=10**7)
parser.add_argument("--folder", default="/dev/shm")
args = parser.parse_args()
tempfile.tempdir, real_blocks, started = args.folder, Sampler.blocks, []


def replayed(sampler, state, first, stop):
    warm_up, *recorded = itertools.islice(real_blocks(sampler, state, first, stop), 9)
    started.append(time.perf_counter())
    yield warm_up
    length = recorded[0].stop
    for start, block in zip(range(0, stop, length), itertools.cycle(recorded)):
        yield block._replace(first=start, stop=start + length)


heading("Fields kept", "Draws", "Seconds to write and join", "To analyze", "Million draws a second")
model, draws = lf.load_model("phi4-20"), args.draws // 2**16 * 2**16
for fields in (True, False):
    with mock.patch.object(Sampler, "blocks", replayed):
        ensemble = lf.sample(model, draws=draws, algorithm="flow", chains=32, fields=fields, progress=False)
    seconds, start = time.perf_counter() - started[-1], time.perf_counter()
    lf.analyze(ensemble)
    again = time.perf_counter() - start
    row("yes" if fields else "no", f"{draws:,}", f"{seconds - again:.1f}", f"{again:.1f}", f"{draws / seconds / 1e6:.2f}")
    ensemble.close()
