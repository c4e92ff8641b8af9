"""The Ising point in two dimensions at g = 1, from the commands alone: its coupling and exponents, and then Za/Zp."""

import argparse
import sys
import tempfile

from common import CLI, HERE, heading, row, timed

from lattice_flows import Estimate
from truth import pull

MU2, RATIO = -1.272468, 1 / (1 + 2**0.75)
KNOWN = {"mu2": (MU2, 5e-4), "nu": (1, 0.02), "gamma_over_nu": (1.75, 0.00875)}  # with the error to be reached
SCANS = [
    ("theory.shape=[[8,8],[16,16],[32,32],[64,64]]", "theory.mu2=[-1.265,-1.28]", "sample.draws=1e6"),
    ("theory.shape=[[128,128]]", "theory.mu2=[-1.272]", "sample.draws=4e5"),
]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["fit", "ratio"])
parser.add_argument("--out", help="a folder that keeps the scan")
args, failures, scratch = parser.parse_args(), [], tempfile.TemporaryDirectory()
config, folder = HERE.parent / "configs" / "scans" / "critical-2d.toml", args.out or scratch.name

if "fit" in args.parts:
    seconds = sum(timed(*CLI, "scan", config, *words, "--out", folder).seconds for words in SCANS)
    (fit,) = (job := timed(*CLI, "scaling", folder, "--json")).json["fits"]
    heading("Quantity", "Fit", "Known", "Pull")
    for name, (value, wanted) in KNOWN.items():
        found = Estimate(**fit["estimates"][name])
        row(f"`{name}`", found, value, f"{pull(found, value):+.1f}")
        failures += [f"{name} is {found}"] * (abs(pull(found, value)) > 3 or found.error > wanted)
    print(f"\np = {fit['chance']:.2f}, after {seconds + job.seconds:.0f} s")
    failures += fit["problems"]

if "ratio" in args.parts:
    heading("Lattice", "Za/Zp", f"Less {RATIO:.5f}")
    for side in (8, 16, 32):
        words = f"theory.shape=[{side},{side}]", f"theory.mu2={MU2}", "sample.draws=1e5"
        result = timed(*CLI, "interface", config, *words, "--json", "--out", f"{scratch.name}/{side}").json
        found = Estimate(**result["estimates"]["ratio"])
        row(f"{side}²", found, Estimate(found.mean - RATIO, found.error))
        failures += result["problems"]
sys.exit("\n".join(failures) or 0)
