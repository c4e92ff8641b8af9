"""The shipped models: ESS, tails and speed through the command line, and with --peers the ratios to the peers."""

import argparse
import math
import sys

from common import heading, peer, row, run, shipped

import lattice_flows as lf
import truth

PEERS = {"cluster": "vectorized clusters in C", "hmc": "blackjax HMC"}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(lf.info().facts))
parser.add_argument("--peers", action="store_true")
parser.add_argument("--plot", help="a PNG file for ESS and cost against L; needs --peers")
parser.add_argument("--times", type=int, default=1, help="how many times as many draws to make, as on a GPU")
args = parser.parse_args()

rates, ess = {"lattice_flows": {}} | {label: {} for label in PEERS.values()}, {}
tails, compared, failed = ("Tail index", "Largest weight"), [], []
heading(
    "Preset", "Draws", "ESS", "Acceptance", *tails, "Largest pull", "Effective/s", *(["Clusters", "Ratio"] * args.peers)
)
for name in args.names:
    facts = lf.info(name).facts
    volume, side = math.prod(facts["shape"]), facts["shape"][0]
    quick = volume <= 1024 and facts["flow"]["architecture"] == "multiscale"
    draws = args.times * (10**6 if quick else 10**5 if volume < 2**14 else 20_000)
    job = run(*shipped(name), f"sample.draws={draws}", "seed=20270104")
    d, theory = job.json["diagnostics"], job.json["theory"]
    rate, known = d["effective_samples"] / d["sampling_seconds"], truth.of_preset(name, theory)
    pulls = [abs(truth.pull(job.estimates[key], value)) for key, value in known.items() if key in job.estimates]
    failed += [f"{name}: {d['problems']}"] * (max(pulls, default=0) > 4 or not d["trusted"])
    cells = [f"`{name}`", f"{draws:,}", f"{d['ess']:.2%}", f"{d['acceptance']:.1%}", f"{d['tail_index']:.2f}"]
    cells += [f"{d['largest_weight']:.1f}", f"{max(pulls):.1f}" if pulls else "", f"{rate:,.0f}"]
    is_plotted = name == f"phi4-{side}"
    if is_plotted:
        rates["lattice_flows"][side], ess[side] = rate, d["ess"]
    if args.peers and name not in ("paper-20", "phi4-20-broken", "phi4-512"):
        theirs = peer("cluster", theory)
        rates[PEERS["cluster"]] |= {side: theirs} if is_plotted else {}
        cells += [f"{theirs:,.0f}", f"{rate / theirs:.2f}"]
        compared += [(name, theory, rate)] * (is_plotted and side <= 64)
    row(*cells)

if compared:
    heading("Preset", "HMC, effective/s", "Ratio")
for name, theory, rate in compared:
    rates[PEERS["hmc"]][theory["shape"][0]] = theirs = peer("hmc", theory)
    row(f"`{name}`", f"{theirs:,.0f}", f"{rate / theirs:.0f}")

if args.plot:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    left.plot(sorted(ess), [100 * ess[side] for side in sorted(ess)], "o-", label="lattice_flows")
    left.plot([20, 32], [39.66, 90], "ks", fillstyle="none", label="best published")
    for label, by_side in rates.items():
        right.plot(sorted(by_side), [1e3 / by_side[side] for side in sorted(by_side)], "o-", label=label)
    left.set(ylabel="ESS (%)", ylim=(0, 102))
    right.set(ylabel="milliseconds per effective sample", yscale="log")
    for ax in (left, right):
        ax.set(xlabel="L", xscale="log")
        ax.set_xticks(sorted(ess), sorted(ess))
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    figure.legend(handles=[*right.lines, left.lines[1]], loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(args.plot, dpi=110)
sys.exit("\n".join(failed) or 0)
