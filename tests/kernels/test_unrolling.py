"""JAX functions of one number, compiled by each back end, against mpmath and against JAX."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from lattice_flows.bijections import FAMILIES, StackSpec
from lattice_flows.kernels import elementary, llvm
from lattice_flows.kernels.cpu import Cpu
from lattice_flows.kernels.program import Operand, Unsupported, write_program
from lattice_flows.kernels.unrolling import apply
from support import BACKENDS

SPECIAL = np.float32([0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30, -1e-30, 1, -1])
SIZES = np.geomspace(1e-6, 80, 190, dtype=np.float32)


def by_kernel(backend, function, rows):
    """Apply a function from one vector to another to each column."""

    def body(kernel, *, given, found):
        found[0] = apply(kernel, function, given[0])

    found = np.zeros((1, *jax.eval_shape(function, rows[:, 0]).shape, rows.shape[1]), np.float32)
    launch = jax.jit(
        lambda rows: backend.launch(body, [1], shared={}, read={"given": rows[None]}, changed={"found": found})
    )
    return np.asarray(launch(rows)[0][0])


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_elementary_functions_are_right_to_a_few_roundings_and_at_the_edges(backend):
    names = [*elementary.FUNCTIONS, "rsqrt"]
    exact = {"logistic": mpmath.sigmoid, "rsqrt": lambda x: 1 / mpmath.sqrt(x)}
    x = np.concatenate([SIZES, -SIZES, SPECIAL])
    found = by_kernel(backend, lambda x: jnp.concatenate([getattr(jax.lax, name)(x) for name in names]), x[None])
    for name, values in zip(names, found, strict=True):
        truth = np.array([complex((exact.get(name) or getattr(mpmath, name))(mpmath.mpf(float(v)))) for v in x[:380]])
        rounding = 2**-24 * (6 + (x[:380] ** 2 if name == "erfc" else 0))  # erfc inherits that of x²
        assert (abs(values[:380] - truth.real) <= rounding * abs(truth) + 1e-37)[truth.imag == 0].all(), name
        assert np.isnan(values[:380][truth.imag != 0]).all(), name
        np.testing.assert_allclose(values[380:], getattr(jax.lax, name)(SPECIAL), rtol=1e-6, err_msg=name)


def test_the_logarithm_has_no_bias_that_a_large_lattice_would_add_up():
    x = np.random.default_rng(0).lognormal(0, 0.5, (1, 2**18)).astype(np.float32)
    assert abs((by_kernel(Cpu.here(), jnp.log, x) - np.log(x.astype(float))).sum()) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_plain_jax_far_into_the_tails(family, backend):
    spec = StackSpec([family])

    def both_ways(row):
        h = spec.build(row[1 : 1 + spec.n_even], row[1 + spec.n_even :])
        return jnp.stack([*h.forward(row[0]), *h.inverse(row[0])])

    sizes = np.geomspace(1e-3, 1e12, 59)
    x = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]])
    rows = np.vstack([x, np.random.default_rng(0).normal(size=(spec.n_even + spec.n_odd, len(x)))]).astype(np.float32)
    rows[1, :2] = np.nan, np.inf
    fused, plain = by_kernel(backend, both_ways, rows), np.asarray(jax.jit(jax.vmap(both_ways, 1, 1))(rows))
    np.testing.assert_allclose(fused, plain, rtol=2e-5, atol=2e-5)  # this holds NaN and ±inf to their places too


def test_what_no_kernel_can_do_is_refused_by_name():
    with pytest.raises(Unsupported, match="cannot compute sin"):
        by_kernel(Cpu.here(), jnp.sin, SIZES[None])


def test_a_kernel_compiles_for_arm():
    def body(kernel, *, x):
        kernel.loop(3, lambda row, _: x.add(row, apply(kernel, lambda x: jnp.exp(x) * jax.lax.rsqrt(x), x[row])))

    arm = Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "")
    lanes, operand = arm.lanes(64), Operand("x", np.dtype("f4"), (), varies=True, is_changed=True)
    code = arm.machine_code(llvm.text_of(write_program(body, [operand], registers=arm.registers(lanes)), lanes))
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)  # ELF's number for AArch64
    assert not arm.is_tested


def test_machine_code_is_cached_for_each_processor_and_damage_is_mended(tmp_path):
    program = f"""
import dataclasses, sys, jax
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
from lattice_flows.kernels.cpu import Cpu
from lattice_flows.kernels.rows import scaled_rows
x = jax.numpy.ones((2, 16))
for cpu in (Cpu.here(), dataclasses.replace(Cpu.here(), name="generic")):
    assert scaled_rows(cpu, x, jax.numpy.arange(2), 3 * x[0, 0]).sum() == 96
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    kept, damaged = tmp_path.glob("kernel_*")
    written, code = kept.stat().st_mtime_ns, damaged.read_bytes()
    damaged.write_bytes(code[:-100])
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (kept.stat().st_mtime_ns, damaged.read_bytes()) == (written, code)


def test_threads_may_need_one_new_kernel_at_the_same_time():
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: by_kernel(Cpu.here(), lambda x: 7 * x - 2, np.ones((1, 4), np.float32)), range(4))
    np.testing.assert_array_equal(list(found), 5)


FRAGMENTED = """
import ctypes, mmap, numpy as np
from test_unrolling import Cpu, by_kernel

by_kernel(Cpu.here(), lambda x: 2 * x, np.ones((1, 4), np.float32))  # so that all libraries are loaded
libc, size, page = ctypes.CDLL(None), ctypes.c_size_t, mmap.PAGESIZE
libc.mmap.restype = size
reserve = lambda length: libc.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))
start = reserve(2**40)
while reserve(page) > start:
    pass
for k in range(1, 256):
    libc.munmap(size(start + k * 2**32), size(page))
print(by_kernel(Cpu.here(), lambda x: 3 * x + 0.5, np.ones((1, 4), np.float32)).sum())
"""


def test_a_kernel_loads_where_the_free_pages_lie_gigabytes_apart():
    """As they can in a long session. Machine code must still reach its constants by 32-bit offsets."""
    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    done = subprocess.run(
        [sys.executable, "-c", FRAGMENTED], env=os.environ | {"PYTHONPATH": folders}, capture_output=True, text=True
    )
    assert done.stdout == "14.0\n", done.stderr
