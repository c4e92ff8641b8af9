"""Compile the sampler and the training step for an H100 without one, and count their launches and memory traffic.

It needs the `cuda13` extra and JAX_PLATFORMS=cpu. Nothing is run. XLA's operations count their operands and results
once, and a slice only its part. Our kernels count each row that they read or write, as if there were no cache.
"""

import argparse
import math
import re
import time
from collections import Counter

import jax
import numpy as np
from common import heading, row
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import lattice_flows as lf
from lattice_flows.device import mesh, sizes, trees
from lattice_flows.device.streams import stream
from lattice_flows.kernels.gpu import Gpu
from lattice_flows.sampling import sampler
from lattice_flows.sampling.algorithms import FLOW
from lattice_flows.sampling.recording import Instruments
from lattice_flows.theory.observables import Observables
from lattice_flows.training import reverse_kl, step

MEMORY = 84_942_979_072
H100 = f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: {MEMORY}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
}}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 minor: 0 }}
"""
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency", "opt-barrier"}
PARTIAL = {"slice", "dynamic-slice", "gather"}
OPERATION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(.*)")


def size_of(shapes):
    arrays = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for _, bits, sides in arrays)


def computations(text):
    """Return {computation: {name: (shapes, operation, operands, the rest of the line)}} of a compiled program."""
    found = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = found["ENTRY" if head[1] else head[2]] = {}
        elif parts := OPERATION.match(line):
            body[parts[1]] = parts[2], parts[3], re.findall(r"%([\w.\-]+)", parts[4]), parts[4] + parts[5]
    return found


def traffic(program, body, shapes, operation, operands, rest):
    read, written = [size_of(body[name][0]) for name in operands], size_of(shapes)
    inner = program[re.search(r"calls=%([\w.\-]+)", rest)[1]] if operation == "fusion" else {}
    for name, (_, kind, _, number) in inner.items():
        if kind == "parameter":
            views = {name} | {other for other, op in inner.items() if op[1] == "bitcast" and name in op[2]}
            users = [op for other, op in inner.items() if other not in views and views & set(op[2])]
            if all(op[1] in PARTIAL and op[2][0] in views for op in users):
                index = int(re.match(r"\d+", number)[0])
                read[index] = min(read[index], sum(size_of(op[0]) for op in users))
    return sum(read) + written


def census(program, name="ENTRY"):
    """A loop whose length is open, which is the one over the sweeps of a call, counts once."""
    total, body = Counter(), program[name]
    for shapes, operation, operands, rest in body.values():
        if operation in FREE or operation.endswith("-done"):
            continue
        if operation in ("while", "conditional", "call"):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            inner = re.search(r"(?:body=|to_apply=|true_computation=|branch_computations=\{[^}]*)%([\w.\-]+)", rest)
            total += Counter({key: n * (int(trips[1]) if trips else 1) for key, n in census(program, inner[1]).items()})
        elif "mosaic_gpu" in rest:
            total += Counter(launches=1, kernels=1)
        else:
            total += Counter(launches=1, bytes=traffic(program, body, shapes, operation, operands, rest))
    return total


def kernel_bytes(flow):
    """Each site of a sampling kernel reads its stencil and its noise, and writes its value and its log q."""
    passes = [2] + [1] * (len(flow.tiers) - 1)  # the coarse tier is evaluated for both signs
    rows = [tier.count * (tier.rows.shape[-1] + tier.far_rows.shape[-1] + 3) for tier in flow.tiers]
    return 4 * np.dot(passes, rows)


class Compiled(Exception):
    """Carries a program out of the constructor that would go on to run it."""


def compiled(build):
    """Let `build` make its program as it would on an H100. Return it, its size, and the seconds that it took."""
    card = Mesh(
        np.array(topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices),
        ("device",),
    )

    def place(tree, spec):
        def abstract(leaf):
            shaped = np.asarray(leaf)
            return jax.ShapeDtypeStruct(shaped.shape, shaped.dtype, sharding=NamedSharding(card, spec))

        with mesh.precise():
            return jax.tree.map(lambda leaf: leaf if isinstance(leaf, float) else abstract(leaf), tree)

    def compile_to_fit(lower, size, _):
        with mesh.precise():
            raise Compiled(computations(lower(size).compile().as_text()), size)

    for module in (mesh, trees, sampler, step):
        module.place, module.all_devices, module.compile_to_fit = place, lambda: card, compile_to_fit
    jax.default_backend, sizes.device_memory = lambda: "gpu", lambda: int(0.75 * MEMORY)  # JAX's share of it
    start = time.process_time()
    try:
        build()
    except Compiled as result:
        return *result.args, time.process_time() - start


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("preset", nargs="?", default="phi4-64")
model = lf.load_model(parser.parse_args().preset)
theory, flow, key, volume = model.theory, model.flow.using(Gpu()), stream(0, "sampling"), model.theory.volume
instruments = Instruments.of(theory, Observables(theory).measured, {})._replace(backend=None)
heading("Program", "Fields", "Launches", "Of them our kernels", "Bytes for each site", "CPU seconds to compile")

chains, lengths = 128, {"thermalization": 32, "thin": max(volume // 32, 1)}
program, draws, seconds = compiled(
    lambda: sampler.Sampler(
        theory,
        FLOW,
        instruments,
        flow=flow,
        landscape=None,
        key=key,
        chains=chains,
        batch=sizes.sampling_batch(volume),
        **lengths,
    )
)
count = census(program)
moved = (count["bytes"] / (draws * chains) + kernel_bytes(flow)) / volume
row("Sampling block", f"{draws * chains:,}", count["launches"], count["kernels"], f"{moved:.0f}", f"{seconds:.0f}")

loss = reverse_kl(theory.action_pytree())
program, batch, seconds = compiled(lambda: step.Stepper(flow, loss, sizes.training_batch(volume), key))
count = census(program)
row(
    "Training step",
    batch,
    *(count[name] // step.STEPS_IN_A_CALL for name in ("launches", "kernels")),
    "",
    f"{seconds:.0f}",
)
