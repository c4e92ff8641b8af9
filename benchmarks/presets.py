"""The shipped models: ESS, tails and speed through the command line, and with --peers the ratios to the peers."""

import argparse
import math
import sys

from common import HERE, heading, row, run, shipped, timed

import lattice_flows as lf

PEERS = {"cluster": "vectorized clusters in C", "hmc": "blackjax HMC"}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(lf.info().facts))
parser.add_argument("--peers", action="store_true")
parser.add_argument("--plot", help="a PNG file for ESS and cost against L; needs --peers")
parser.add_argument("--times", type=int, default=1, help="how many times as many draws to make, as on a GPU")
args = parser.parse_args()


def training_seconds(name):
    """With the models that it was grown from."""
    facts = lf.info(name).facts
    parent = facts["train"].get("start_from")
    return facts["training_seconds"] + (training_seconds(parent) if parent else 0)


rates, ess = {"lattice_flows": {}} | {label: {} for label in PEERS.values()}, {}
heading(
    "Preset",
    "Draws",
    "ESS",
    "Acceptance",
    "Tail index",
    "Largest weight",
    "Longest rejection",
    "Effective/s",
    "Training",
)
compared = {}
for name in args.names:
    facts = lf.info(name).facts
    quick = math.prod(facts["shape"]) <= 1024 and facts["flow"]["architecture"] == "multiscale"
    draws = args.times * (10**6 if quick else 10**5)
    result = run(*shipped(name), f"sample.draws={draws}", "seed=20270104").json
    d = result["diagnostics"]
    rate = d["effective_samples"] / d["sampling_seconds"]
    tails = f"{d['tail_index']:.2f}", f"{d['largest_weight']:.1f}", d["longest_rejection"]
    label = f"`{name}`" + ("" if d["trusted"] else " (not trusted)")
    row(
        label,
        f"{draws:,}",
        f"{d['ess']:.2%}",
        f"{d['acceptance']:.1%}",
        *tails,
        f"{rate:,.0f}",
        f"{training_seconds(name):.0f} s",
    )
    side = facts["shape"][0]
    if name == f"phi4-{side}":
        rates["lattice_flows"][side], ess[side] = rate, d["ess"]
    if name in (f"phi4-{side}", "phi4-3d-8"):
        compared[name] = result["theory"], rate

if args.peers:
    heading("Preset", "Peer", "Its effective samples per second", "Our ratio", "Effective samples that repay training")
    for name, (theory, ours) in compared.items():
        side, plane = theory["shape"][0], len(theory["shape"]) == 2
        for peer in PEERS if plane and side <= 64 else ["cluster"]:
            words = peer, theory["m2"], theory["lam"], *theory["shape"]
            theirs = float(timed(sys.executable, HERE / "peers.py", *words).out)
            rates[PEERS[peer]] |= {side: theirs} if plane else {}
            repaid = training_seconds(name) / (1 / theirs - 1 / ours)
            repaid = f"{float(f'{repaid:.2g}'):,.0f}" if repaid > 0 else "never"
            row(f"`{name}`", PEERS[peer], f"{theirs:,.0f}", f"{ours / theirs:.2f}", repaid)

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
