"""The multiscale flow starts as the free field, in which a site y given its stencil x is Gaussian:

    mean = ⟨y x⟩ ⟨x x⟩⁻¹ x,        spread² = ⟨y y⟩ − ⟨y x⟩ ⟨x x⟩⁻¹ ⟨x y⟩

Fields are in units of `scale`, about their root mean square. The peak's sign, where a site sees it, is one more x.
"""

import math

import numpy as np

from lattice_flows.flows.conditioner import STENCIL_REACH, Start
from lattice_flows.theory.gaussian import FreeField

_SIGN_REACH = STENCIL_REACH / 2  # the sign feeds the features about as much as one of four nearest neighbours
_ENTRIES = 2**20  # of the covariances that are held at once
_LEAST_WEIGHT = 1e-6  # a far neighbour that the near ones screen still has a share of F
_RIDGE = 1e-12  # an absent neighbour's row and column of ⟨x x⟩ are zero, and this gives it the weight 0


def free_start(offsets: np.ndarray, free: FreeField, scale: float, *, far: int, signed: bool, averaged: bool) -> Start:
    """Return the start of networks with these offsets. With `averaged`, they see only the mean of their stencil."""
    parts = np.array_split(offsets, math.ceil(offsets.size * offsets.shape[1] / _ENTRIES))
    linear, spread = map(
        np.concatenate, zip(*(_conditionals(part, free, scale, signed) for part in parts), strict=True)
    )
    distance2 = (offsets**2).sum(-1)
    reach = distance2[:, :1] / np.where(distance2 > 0, distance2, np.inf)  # it falls as 1/distance²
    reach = STENCIL_REACH * reach / np.maximum(np.linalg.norm(reach, axis=1, keepdims=True), 1)
    if signed:
        reach = np.pad(reach, ((0, 0), (1, 0)), constant_values=_SIGN_REACH)
    if averaged:
        linear, reach = linear.sum(1, keepdims=True), reach[:, :1]
    if not far:
        return Start(linear, spread, reach)
    weights = linear[:, -far:] + _LEAST_WEIGHT * reach[:, -far:]
    total = np.maximum(abs(weights).sum(1, keepdims=True), _RIDGE)
    linear = np.concatenate([linear[:, :-far], total], 1)
    return Start(linear, spread, reach[:, : linear.shape[1]], weights / total)


def _conditionals(offsets: np.ndarray, free: FreeField, scale: float, signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean's weights on each stencil, and the spread."""
    points = np.pad(offsets, ((0, 0), (0, 1), (0, 0)))  # the site itself comes last
    present = np.pad(offsets.any(-1), ((0, 0), (0, 1)), constant_values=True)
    joint = free.covariance(points[:, :, None] - points[:, None]) / scale**2
    if signed:  # the sign comes first
        joint = np.pad(joint, ((0, 0), (1, 0), (1, 0)), constant_values=free.mean / scale)
        joint[:, 0, 0] = 1
        present = np.pad(present, ((0, 0), (1, 0)), constant_values=True)
    joint = joint * (present[:, :, None] & present[:, None])
    xx, xy = joint[:, :-1, :-1], joint[:, :-1, -1]
    linear = np.linalg.solve(xx + _RIDGE * np.eye(xx.shape[1]), xy[..., None])[..., 0]
    return linear, np.sqrt(joint[:, -1, -1] - (linear * xy).sum(1))
