"""What several test files share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import lattice_flows as lf
from lattice_flows.kernels.cpu import Cpu
from lattice_flows.kernels.gpu import Gpu
from truth import pull

FORMATS = Path(__file__).parent / "storage" / "formats"
SMALL, SMALL_MODEL = lf.Phi4((4, 4), m2=-4.0, lam=8.0), FORMATS / "2" / "finished" / "model.h5"
THEORY = ("phi4-20", "theory.shape=[4,4]", "theory.lam=8")
TRAINED = (*THEORY, f"train.start_from={SMALL_MODEL}", "train.steps=0")
if os.environ.get("JAX_PLATFORMS", "cpu") == "cpu":
    BACKENDS = {"own": Cpu.here(), "pallas": Gpu(interpret=True)}
    if "+avx512f" in Cpu.here().features.split(","):
        BACKENDS["avx2"] = Cpu(Cpu.here().triple, "haswell", "+avx,+avx2,+fma")
else:
    BACKENDS = {"own": Gpu()}


def assert_agrees(results, truth, precision):
    """Every value lies within 4σ, with an error below `precision` times its size, or times 0.1 if that is more."""
    for name, value in truth.items():
        estimate = results[name]
        assert abs(pull(estimate, value)) < 4, f"{name} is {estimate!r}, not {value}"
        assert estimate.error < precision * max(abs(estimate.mean), 0.1), f"{name} is only {estimate}"


class Gaussian(nnx.Module):
    """Independent sites: a flow that compiles at once and can be made as bad as a test needs."""

    def __init__(self, shape, width, mean=0.0):
        self.shape = shape
        self.mean, self.log_width = nnx.Param(jnp.float32(mean)), nnx.Param(jnp.log(jnp.float32(width)))

    def sample(self, key, count):
        noise = jax.random.normal(key, (count, *self.shape), jnp.float32)
        phi = self.mean[...] + jnp.exp(self.log_width[...]) * noise
        return phi, self.log_prob(phi)

    def log_prob(self, phi):
        log_q = jax.scipy.stats.norm.logpdf(phi, self.mean[...], jnp.exp(self.log_width[...]))
        return log_q.reshape(len(phi), -1).sum(1, dtype=float)


def shaken(module, dtype=np.float32, size=0.1):
    """Move a module's weights away from their start, and convert them."""
    rng = np.random.default_rng(1)
    with jax.enable_x64(True):
        for _, node in nnx.iter_graph(module):
            if isinstance(node, nnx.Variable) and np.issubdtype(node.dtype, np.floating):
                value = np.asarray(node.get_value()) + size * isinstance(node, nnx.Param) * rng.normal(size=node.shape)
                node.set_value(jnp.asarray(value.astype(dtype)))
    return module


def untrained(theory, flow):
    return lf.train(theory, flow=flow, steps=0, progress=False)


def launch(*words, cores=2, **options):
    devices = ["--cores", cores] if words[0] in ("run", "train", "sample", "scan") else []
    line = [sys.executable, "-m", "lattice_flows", *map(str, [*words, *devices])]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0):
    try:
        out, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return out, errors


def command(*words, status=0, **options):
    return finish(launch(*words, **options), status)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None or condition(), process.communicate()[1]
        time.sleep(0.002)


def arrays(path):
    """Read a file with plain h5py, less its timings."""
    found = {}
    with h5py.File(path, locking=False) as file:
        file.visititems(lambda name, item: found.update({name: item[()]}) if hasattr(item, "shape") else None)
    return {name: value for name, value in found.items() if not name.endswith("_seconds")}


def assert_same_file(a, b):
    np.testing.assert_equal(arrays(a), arrays(b))
