"""Draw the manual's pictures. Each folder is that of a command on the page that shows the picture."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lattice_flows as lf
from lattice_flows.flows.plan import plan_tiers
from lattice_flows.flows.stencils import ABSENT

HERE, SIDE = Path(__file__).parent, 16


def panels(count, height=3.1):
    return Figure(figsize=(9, height), layout="constrained").subplots(1, count)


def save(axes, name):
    axes[0].figure.savefig(HERE / name, dpi=100, metadata={"Software": None})


def masks():
    tiers = plan_tiers((SIDE, SIDE), neighbours=[12], separation=[[8, 4], [16, 4]], width=[8, 14])
    steps = [(tier, step) for tier in tiers for step in np.unique(tier.step)]
    coarse = len(tiers[0].sites)
    shown, axes = [coarse - 1, len(steps) - 22, len(steps) - 4, len(steps) - 1], panels(4, 3.0)
    for ax, number in zip(axes, shown, strict=True):
        tier, step = steps[number]
        now, earlier = tier.sites[tier.step == step], np.concatenate([t.sites[t.step == s] for t, s in steps[:number]])
        one = now[np.hypot(*np.subtract(np.divmod(now, SIDE), SIDE / 2)).argmin()]
        stencil = tier.stencil[tier.sites == one][0]
        ax.plot(*np.divmod(np.arange(SIDE**2), SIDE), ".", color="0.8", markersize=2, label="still to come")
        ax.plot(*np.divmod(earlier, SIDE), "o", color="0.45", markersize=4, label="drawn already")
        ax.plot(*np.divmod(now, SIDE), "s", color="C1", markersize=5, label="this step's mask")
        ax.plot(
            *np.divmod(stencil[stencil != ABSENT], SIDE), "o", color="C0", fillstyle="none", label="one site's stencil"
        )
        ax.plot(*np.divmod(one, SIDE), "*", color="C1", markeredgecolor="C0", markersize=13)
        ax.set(title=f"Step {number + 1} of {len(steps)}", xticks=[], yticks=[], aspect="equal")
    axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    save(axes, "masks.png")


def first_run(folder):
    axes = panels(3, 2.6)
    for plot, ax in zip((lf.plots.field, lf.plots.magnetization_histogram, lf.plots.correlator), axes, strict=True):
        plot(folder, ax)
    axes[2].set_title("Correlator")
    save(axes, "first-run.png")


def tutorial(folder):
    axes, scan = panels(2), lf.load_scan(folder)
    scan.plot("binder", axes[0])
    scan.plot("chi_abs", axes[1])
    save(axes, "tutorial.png")


def collapse(folder):
    axes, fit = panels(2), lf.load_scan(folder).critical_point()
    fit.plot("binder", axes[0])
    fit.plot("chi", axes[1])
    save(axes, "collapse.png")


parser = argparse.ArgumentParser(description=__doc__)
for draw in (first_run, tutorial, collapse):
    parser.add_argument(f"--{draw.__name__.replace('_', '-')}", type=draw, metavar="DIR")
parser.parse_args()
masks()
