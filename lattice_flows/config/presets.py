"""The presets, and the models that ship with them."""

from pathlib import Path

from lattice_flows.config.hints import nearest
from lattice_flows.storage.pieces import MODEL

FROM_SCRATCH = "none"
"""As `train.start_from`, this keeps a run from starting with a shipped model."""
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package; a checkout has them at its top.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent


def presets() -> dict[str, Path]:
    """Return the configuration file of each preset."""
    return {path.stem: path for path in sorted((_DATA / "configs").glob("*.toml"))}


def example_files() -> list[Path]:
    """Return the configurations to start from, and the scripts for SLURM."""
    return sorted(path for folder in ("examples", "scans", "slurm") for path in (_DATA / "configs" / folder).iterdir())


def pretrained() -> dict[str, Path]:
    """Return the shipped model of each preset that has one."""
    return {path.stem: path for path in sorted((_DATA / "runs" / "pretrained").glob("*.h5"))}


def model_path(name: str | Path) -> Path:
    """Return the file of a model given as a preset's name, a file or a run's folder."""
    path = pretrained().get(str(name).lower(), Path(name).expanduser())
    path = path / MODEL if path.is_dir() else path
    if not path.is_file():
        hint = nearest(Path(name).name.lower(), list(pretrained()))
        raise FileNotFoundError(f"there is no model {path}, and no preset of that name; the nearest preset is {hint}")
    return path
