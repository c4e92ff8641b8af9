"""Files of earlier formats, seen as today's. They are translated as they are opened, and never changed on disk.

From format 1 to 2:

    models and checkpoints   The weights get their names of today. The tables of sites give way to their digest.
                             An audit that a checkpoint had begun is dropped, since it made other moves.
    ensembles                The chains' state gets its names of today. An observable that took a name of ours is
                             called own_NAME. The draws that HMC made are counted as `plain_hmc_draws`.
"""

import hashlib
import re
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.flows.plan import digest, digest_of_tiers
from lattice_flows.flows.stencils import ABSENT
from lattice_flows.records import below
from lattice_flows.storage.attributes import Attributes, EnsembleAttributes, ModelAttributes, theory_of
from lattice_flows.storage.hdf5 import CheckedFile
from lattice_flows.storage.layout import OWN_PREFIX, reserved_names
from lattice_flows.theory import Symmetry

_FORMAT_1_PATHS = {
    r"weights/scale": "constants/scale",
    r"weights/log_odds": "weights/log_odds",
    r"weights/zero_mode/raw": "weights/zero_mode",
    r"weights/spectrum/log_scale": "weights/spectrum",
    r"weights/tiers/(\d+)/conditioner/(?:own|shared)/(\w+)": r"weights/tier\1/\2",
    r"weights/tiers/(\d+)/conditioner/(\w+)": r"constants/tier\1/\2",
    r"weights/conditioner/(?:own|shared)/(\w+)": r"weights/layers/\1",
    r"weights/conditioner/(\w+)": r"constants/layers/\1",
    r"(weights|audit)/.*": None,
    r"state/chains/phi": "state/phi",
    r"state/chains/log_weight": "state/moves/flow/log_weight",
    r"state/chains/values/slice_power": "state/last/slice_power",
    r"state/chains/values/(\w+)": r"state/last/observables/\1",
    r"state/tuning/(\w+)": r"state/moves/hmc/\1",
}
"""The first pattern that matches a path gives today's, or None to drop it. Any other path stays."""
_FORMAT_1_SERIES = {"magnetization", "phi2", "phi4", "action_density", "structure_factor", "schwinger_dyson"}


class Upgraded(NamedTuple):
    attrs: dict[str, Any]
    paths: dict[str, str]  # where each array is stored, by its path of today
    shapes: dict[str, tuple[int, ...]]  # by its path of today


def upgraded(file: CheckedFile, kind: type[Attributes]) -> Upgraded:
    attrs, shapes = file.attributes(), file.shapes()
    paths = {path: path for path in shapes}
    if attrs["format_version"] == 1:
        weights = {name: file.read(path) for name, path in below("weights", paths).items()}
        with file.blamed():
            attrs, paths = _from_format_1(attrs, list(shapes), weights, kind)
    return Upgraded(attrs, paths, {path: shapes[stored] for path, stored in paths.items()})


def _from_format_1(
    attrs: dict[str, Any], stored: list[str], weights: dict[str, np.ndarray], kind: type[Attributes]
) -> tuple[dict[str, Any], dict[str, str]]:
    paths = {new: old for old in stored if (new := _path_today(old))}
    theory = theory_of(attrs["theory"], Symmetry(attrs["symmetric"], homogeneous=None, isotropic=None))
    attrs = attrs | {"homogeneous": theory.symmetry.homogeneous, "isotropic": theory.symmetry.isotropic}
    if kind is EnsembleAttributes:
        for name in below("observables", paths).keys() & reserved_names(theory) - _FORMAT_1_SERIES - {"chain", "draw"}:
            paths[f"observables/{OWN_PREFIX}{name}"] = paths.pop(f"observables/{name}")
        return attrs | {"plain_hmc_draws": 0 if attrs["algorithm"] == "flow" else max(attrs["next_draw"], 0)}, paths

    if attrs["config"]["flow"]["symmetric"]:
        paths.pop("weights/log_odds", None)  # it was a constant 0
    attrs = attrs | {"plan": _plan_digest(weights)}
    if kind is ModelAttributes:  # its ensembles know it by this fingerprint
        attrs["model"] = hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()[:16]
    return attrs, paths


def _path_today(path: str) -> str | None:
    for pattern, replacement in _FORMAT_1_PATHS.items():
        if found := re.fullmatch(pattern, path):
            return replacement and found.expand(replacement)
    return path


def _plan_digest(tables: dict[str, np.ndarray]) -> str:
    if "stencil" in tables:  # the checkerboard
        return digest([tables["sites"], tables["stencil"]])
    tiers: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    while tier := below(f"tiers/{len(tiers)}/tier", tables):  # packed in rounds and pieces
        real = tier["sites"] != ABSENT
        network = np.broadcast_to(tier["network"][..., None], real.shape)
        tiers.append((tier["sites"][real], network[real], tier["stencil"].swapaxes(2, 3)[real]))
    return digest_of_tiers(tiers)
