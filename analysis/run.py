"""Run the notebooks, and write them with their outputs to a folder."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent


def is_progress(output):
    """Progress goes to stderr, or into a bar that rich draws."""
    return output.get("name") == "stderr" or "white-space:pre" in output.get("data", {}).get("text/html", "")


def execute(path, out, small):
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("SMALL = False", f"SMALL = {small}")
    nbclient.execute(notebook, cwd=out, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_progress(output)]
    nbformat.write(notebook, out / path.name)
    return out / path.name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    parser.add_argument("--out", type=Path, default=Path("runs/notebooks"))
    parser.add_argument("--small", action="store_true", help="on tiny lattices, two notebooks at a time")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = str(HERE.parent / "benchmarks")  # two notebooks take their models from there
    with ProcessPoolExecutor(2 if args.small else 1) as pool:
        for job in [pool.submit(execute, path, args.out, args.small) for path in args.notebooks]:
            print(job.result(), flush=True)
