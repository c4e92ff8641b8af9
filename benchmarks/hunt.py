"""Default runs on random theories, against the classical sampler of simd.c: is any result wrong and trusted?

The theories are in the hopping convention, in one to four dimensions, on even, odd and thin lattices. They lie in both
phases and near the critical line, with lam from 0.001 to 100, and two in five have a small field. Several share
each lattice, and so its compiled programs. Every core takes a share, and the same command resumes.

With --wider they are in the (m2, lam) convention, with random components, boundaries, links, site values and c6.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import simd
from common import describe, heading, row
from scipy import stats

import lattice_flows as lf
from lattice_flows.device.start import forget_compiled_code

WRONG_SIGMAS = 4.5  # among 1,300 right values, one lies this far out once in a hundred hunts
# Roughly where the critical line lies, by dimension, at these lam. In one dimension, where the field orders locally.
LAMS = (0.001, 0.03, 0.3, 1, 3, 100)
CRITICAL_KAPPA = {
    1: (0.52, 0.65, 0.9, 1.0, 1.0, 0.9),
    2: (0.251, 0.276, 0.336, 0.34, 0.29, 0.221),
    3: (0.167, 0.173, 0.193, 0.19, 0.15, 0.111),
    4: (0.125, 0.129, 0.14, 0.135, 0.105, 0.075),
}


def log_uniform(rng, low, high):
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.4g}")


def random_shape(rng, dimensions, most_sites):
    thin = dimensions > 1 and rng.random() < 0.4
    while True:
        if thin:
            shape = rng.permutation([*rng.integers(2, 5, dimensions - 1), round(log_uniform(rng, 12, 128))])
        else:
            side = round(log_uniform(rng, 2.5, most_sites ** (1 / dimensions)))
            shape = side + rng.integers(-1, 2, dimensions) * (rng.random() < 0.5)
        if shape.min() >= 2 and shape.prod() <= most_sites:
            return shape.tolist()


def random_groups(seed, count, per_lattice, most_sites):
    """Yield lists of theories that share a lattice."""
    rng = np.random.default_rng(seed)
    for number in range(-(-count // per_lattice)):
        shape, tilted = random_shape(rng, 1 + number % 4, most_sites), number % 5 in (1, 3)
        yield [random_theory(rng, shape, tilted) for _ in range(per_lattice)]


def random_theory(rng, shape, tilted):
    lam = log_uniform(rng, 0.001, 100)
    critical = np.interp(np.log(lam), np.log(LAMS), CRITICAL_KAPPA[len(shape)])
    low, high = [(0.3, 0.9), (0.9, 1.15), (1.15, 3)][rng.integers(3)]
    theory = {"shape": shape, "kappa": log_uniform(rng, low * critical, high * critical), "lam": lam}
    # The field is small: the odds of the two peaks, exp(2 h V |M|), range from even to about 10⁸.
    level = math.sqrt(max(1 + (2 * len(shape) * theory["kappa"] - 1) / (2 * lam), 0.5))
    scale = math.prod(shape) * level
    return theory | ({"h": log_uniform(rng, 0.1 / scale, 10 / scale)} if tilted else {})


def wider_groups(seed, count, per_lattice, most_sites):
    """Yield lists of theories that share a lattice and a kind. Each kind has two further keys, or more."""
    rng = np.random.default_rng([seed, 1])
    kinds = ["components", "boundary", "kinetic", "h", "c6", "m2"]
    for number in range(-(-count // per_lattice)):
        chosen = {kinds[number % len(kinds)], *rng.choice(kinds, 2)}
        shape = [max(side, 3) for side in random_shape(rng, 1 + number % 3, most_sites // (1 + ("c6" in chosen)))]
        units, shared = np.eye(len(shape), dtype=int), {}
        offsets = [*units.tolist(), (units[0] + units[-1]).tolist()]
        if "components" in chosen:
            shared["components"] = int(rng.choice([2, 2, 3, 4]))
        if "boundary" in chosen:
            shared["boundary"] = rng.permutation(["antiperiodic", "open", "dirichlet", "periodic"])[
                : len(shape)
            ].tolist()
        yield [wider_theory(rng, shape, chosen, offsets) | shared for _ in range(per_lattice)]


def wider_theory(rng, shape, chosen, offsets):
    hopping = random_theory(rng, shape, tilted=False)
    kappa, lam = hopping["kappa"], hopping["lam"]
    theory = {"shape": shape, "m2": round((1 - 2 * lam) / kappa - 2 * len(shape), 4), "lam": round(lam / kappa**2, 5)}
    if "c6" in chosen:  # three wells of about one depth, which simd.c can still cross between
        lam = -log_uniform(rng, 1, 3)
        theory |= {"m2": round(lam**2 / 4 * rng.uniform(0.3, 1.1), 4), "lam": lam, "c6": 1.0}
    if "kinetic" in chosen:
        weights = [*(log_uniform(rng, 0.3, 2) for _ in shape), round(rng.uniform(-0.15, 0.4), 3)]
        theory["kinetic"] = [{"offset": o, "weight": w} for o, w in zip(offsets, weights, strict=True)]
    if "h" in chosen:
        theory["h"] = rng.normal(0, log_uniform(rng, 0.05, 1), shape).round(4).tolist()
    if "m2" in chosen:
        theory["m2"] = rng.normal(theory["m2"], log_uniform(rng, 0.1, 1), shape).round(4).tolist()
    return theory


def wider_truth(theory, seed):
    keys = {key: value for key, value in theory.items() if key != "shape"}
    steps = min(2 * 10**7 // math.prod(theory["shape"]), 200_000)
    found = simd.observables(tuple(theory["shape"]), steps=steps, seed=seed, **keys)
    terms = (np.abs(theory["m2"]).max() + 8 + abs(theory["lam"]) * found["phi2"][0]) * found["phi2"][0]
    found["action_density"] = found["action_density"][0], math.hypot(found["action_density"][1], 1e-7 * terms)
    size, error = found["abs_magnetization"]
    if "antiperiodic" in theory.get("boundary", ()) and error > 0.01 * size:
        # simd.c cannot move a stiff interface, and then knows only what does not depend on where that lies.
        return {name: found[name] for name in ("phi2", "action_density")}
    is_periodic_and_isotropic = not theory.keys() & {"boundary", "kinetic"}
    return {k: v for k, v in found.items() if is_periodic_and_isotropic or k not in ("structure_factor", "xi")}


def truth(theory, seed):
    """Return {name: (mean, error)} in the hopping convention, whose field is that of (m2, lam) over √kappa."""
    shape, kappa, lam = theory["shape"], theory["kappa"], theory["lam"]
    m2, h = (1 - 2 * lam) / kappa - 2 * len(shape), theory.get("h", 0) / kappa**0.5
    steps = min(3 * 10**7 // math.prod(shape), 200_000)
    found = simd.observables(shape, m2, lam / kappa**2, steps, h=h, seed=seed)
    powers = {"magnetization": 1, "abs_magnetization": 1, "phi2": 2, "chi": 2, "chi_abs": 2, "structure_factor": 2}
    found = {name: np.array(value) / kappa ** (powers.get(name, 0) / 2) for name, value in found.items()}
    # simd.c rounds the couplings and each term of the action to float32, which shows where the terms are large.
    phi2 = found["phi2"][0]
    terms = (abs(1 - 2 * lam) + 2 * len(shape) * kappa + lam * phi2) * phi2
    found["action_density"][1] = math.hypot(found["action_density"][1], 1e-7 * terms)
    return found | ({"log_z": (ring_log_z(theory, phi2), 0.0)} if len(shape) == 1 else {})


def ring_log_z(theory, phi2):
    """In one dimension, the transfer matrix gives log Z exactly."""
    (sites,), kappa, lam = theory["shape"], theory["kappa"], theory["lam"]
    reach = min(8 * phi2**0.5, phi2**0.5 + 3 * lam**-0.25)
    x, step = np.linspace(-reach, reach, 1501, retstep=True)
    half = ((1 - 2 * lam) * x**2 + lam * x**4 - theory.get("h", 0) * x) / 2
    exponent = 2 * kappa * np.outer(x, x) - half[:, None] - half
    values = np.linalg.eigvalsh(step * np.exp(exponent - exponent.max()))
    return sites * (exponent.max() + np.log(values[-1])) + np.log(((values / values[-1]) ** sites).sum())


def compare(theory, seed, algorithm):
    start, phi4 = time.monotonic(), lf.Phi4(**theory)
    source = phi4 if algorithm == "hmc" else lf.train(phi4, seed=seed, progress=False)
    analysis = lf.analyze(lf.sample(source, seed=seed, algorithm=algorithm, progress=False))
    seconds, known = time.monotonic() - start, (truth if "kappa" in theory else wider_truth)(theory, seed)
    pulls = {
        name: (analysis[name].mean - mean) / math.hypot(analysis[name].error, error)
        for name, (mean, error) in known.items()
        if not analysis[name].reason and np.isfinite(error)
    }
    facts = {key: analysis.to_dict()["diagnostics"][key] for key in ("algorithm", "ess", "problems", "widened")}
    return {"theory": theory, "pulls": pulls, "seconds": seconds} | facts


def work(job):
    """Compare the theories of one lattice that have no result yet."""
    (first, theories, args), results = job, []
    for number, theory in enumerate(theories, first):
        if not (
            path := args.out
            / f"{args.seed}-{args.algorithm}-{args.sites}-{args.per_lattice}{'-wider' * args.wider}-{number}.json"
        ).exists():
            result = compare(theory, args.seed * 10**4 + number, args.algorithm)
            path.write_text(json.dumps(result))
            print(number, *cells(result), sep="; ", file=sys.stderr, flush=True)
        results.append(json.loads(path.read_text()))
    forget_compiled_code()
    return results


def take_core(cores):
    os.sched_setaffinity(0, [cores.get()])
    lf.use_all_cores(1)


def cells(result):
    worst = max(result["pulls"], key=lambda name: abs(result["pulls"][name]), default=None)
    pull = f"{result['pulls'][worst]:+.1f} ({worst})" if worst else ""
    verdict = " | ".join(result["problems"]) or "trusted"
    ess = f"{result['ess']:.0%}" if result["ess"] is not None else ""
    return describe(result["theory"]), result["algorithm"], ess, f"{result['seconds']:.0f}", pull, verdict


def summarize(results):
    """Print the tables, and return what fails."""
    trusted = [result for result in results if not result["problems"]]
    wrong = [result for result in trusted if max(map(abs, result["pulls"].values())) > WRONG_SIGMAS]
    heading("Theory", "Algorithm", "ESS", "Seconds", "Largest pull", "Verdict")
    for result in results:
        if result in wrong or result["problems"]:
            row(*cells(result))

    heading("Observable", "Pulls", "Mean", "RMS", "Within 1σ (68.3%)", "Within 2σ (95.4%)", "Largest", "Normal, p")
    pulls = [(name, pull, name in r["widened"]) for r in trusted for name, pull in r["pulls"].items()]
    groups = {name: [p for n, p, wide in pulls if n == name and not wide] for name, _, _ in pulls}
    chances = {name: stats.kstest(values, "norm").pvalue for name, values in groups.items() if values}
    groups |= {"all of those": [p for _, p, wide in pulls if not wide]}
    groups |= {"errors set by rare sectors": [p for _, p, wide in pulls if wide]}
    for name, values in groups.items():
        if len(x := np.array(values)):
            within = (f"{np.mean(abs(x) < sigmas):.1%}" for sigmas in (1, 2))
            moments = f"{x.mean():+.2f}", f"{np.sqrt(np.mean(x * x)):.2f}"
            row(
                name,
                len(x),
                *moments,
                *within,
                f"{abs(x).max():.1f}",
                f"{chances[name]:.2f}" if name in chances else "",
            )

    alone = sum(result["algorithm"] == "flow" for result in results)
    print(f"\n{len(results)} theories, {alone} by the flow alone: {len(trusted)} trusted, {len(wrong)} of them wrong")
    checks = {
        "some are wrong and trusted": wrong,
        "fewer than 95% are trusted": len(trusted) < 0.95 * len(results),
        "the pulls are not normal": min(chances.values()) < 1e-3,
    }
    return [failure for failure, fails in checks.items() if fails]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--theories", type=int, default=150)
    parser.add_argument("--per-lattice", type=int, default=8)
    parser.add_argument("--sites", type=int, default=128, help="at most; 512 can take ten minutes for each theory")
    parser.add_argument("--wider", action="store_true")
    parser.add_argument("--algorithm", default="auto", help="hmc trains nothing, and is far quicker")
    parser.add_argument("--out", type=Path, default=Path("runs/hunt"), help="keeps each theory's result")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    groups = (wider_groups if args.wider else random_groups)(args.seed, args.theories, args.per_lattice, args.sites)
    jobs = [(number * args.per_lattice, group, args) for number, group in enumerate(groups)]
    jobs.sort(key=lambda job: -math.prod(job[1][0]["shape"]))  # the longest first, so that the cores end together

    context = multiprocessing.get_context("spawn")
    cores = context.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with context.Pool(len(os.sched_getaffinity(0)), take_core, [cores]) as pool:
        results = [result for group in pool.imap_unordered(work, jobs) for result in group]
    sys.exit("; ".join(summarize(results)) or 0)
