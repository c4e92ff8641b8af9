"""The whole command with only [theory] given, on theories beyond one periodic field, against known values."""

import argparse
import sys

from common import heading, row, run

from truth import pull, wider

CASES = wider()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(CASES))
args, failures = parser.parse_args(), []

heading("Theory", "Algorithm", "ESS", "Steps", "Whole command, s", "Largest pull", "Trusted")
for name in args.names:
    theory, known = CASES[name]
    job = run(theory)
    d, worst = job.json["diagnostics"], max(abs(pull(job.estimates[key], value)) for key, value in known.items())
    steps = [line for _, line in job.log if line.startswith("training")][-1].split()[1].partition("/")[0]
    row(
        f"`{name}`",
        d["algorithm"],
        f"{d['ess']:.1%}",
        steps,
        f"{job.seconds:.0f}",
        f"{worst:.1f}",
        d["problems"] or "yes",
    )
    failures += [name] * (worst > 4 or not d["trusted"] or d["ess"] < 0.8)
sys.exit(f"these are wrong, not trusted, or below an ESS of 80%: {failures}" if failures else 0)
