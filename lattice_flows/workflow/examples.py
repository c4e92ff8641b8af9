"""Files to start from, which an installed package writes out."""

from pathlib import Path

from lattice_flows.config.presets import example_files
from lattice_flows.storage.atomic import atomic


def write_examples(folder: Path) -> list[Path]:
    """Copy the example configurations and the SLURM scripts into a folder. No file that differs is replaced."""
    contents = {folder.expanduser() / path.name: path.read_bytes() for path in example_files()}
    for goal, content in contents.items():
        if goal.exists() and goal.read_bytes() != content:
            raise FileExistsError(f"{goal} exists already; remove it, or choose another folder")
    for goal, content in contents.items():
        with atomic(goal) as stream:
            stream.write(content)
    return list(contents)
