"""A number with its uncertainty."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lattice_flows.analysis.blocks import BySource


@dataclass(frozen=True)
class Estimate:
    """A mean, its one-sigma error, and the integrated autocorrelation time (½ for independent draws).

    A quantity that cannot be estimated has NaN for its numbers, and a `reason`. `covariance` finds from its
    `fluctuations` how it is correlated with others.
    """

    mean: float
    error: float
    tau_int: float = math.nan
    tau_int_error: float = math.nan
    reason: str | None = None
    fluctuations: BySource = field(default_factory=dict, compare=False)

    @classmethod
    def unknown(cls, reason: str) -> Estimate:
        return cls(math.nan, math.nan, reason=reason)

    def __str__(self) -> str:
        return "unknown" if self.reason else with_error(self.mean, self.error)

    def __float__(self) -> float:
        return float(self.mean)

    def __format__(self, style: str) -> str:
        """A style for numbers, such as .3f or .3, gives mean ± error; a width alone lays out the usual text."""
        layout = re.fullmatch(r"(.?[<>^])?([1-9]\d*)?", style)
        if layout:
            return format(str(self), (layout[1] or ">") + (layout[2] or ""))
        unsigned = re.sub(r"^(.?[<>=^])?[+ ]", r"\1", style)
        return f"{self.mean:{style}} ± {self.error:{unsigned}}"

    def __repr__(self) -> str:
        if self.reason:
            return f"<Estimate unknown: {self.reason}>"
        timing = "" if math.isnan(self.tau_int) else f", tau_int {with_error(self.tau_int, self.tau_int_error)}"
        return f"<Estimate {self}{timing}>"

    def to_dict(self) -> dict[str, Any]:
        return strict(
            {name: value for name, value in vars(self).items() if value is not None and name != "fluctuations"}
        )


def with_error(mean: float, error: float) -> str:
    """Write 10.591 ± 0.052 as 10.591(52): two digits of the error, in the last places of the mean."""
    if math.isnan(mean):
        return "unknown"
    if not (math.isfinite(mean) and 0 < error < math.inf):
        return f"{mean:.6g}"
    exponent = math.floor(math.log10(max(abs(mean), error)))
    if abs(exponent) > 9:
        return f"{with_error(mean / 10.0**exponent, error / 10.0**exponent)}e{exponent}"
    decimals = max(1 - math.floor(math.log10(float(f"{error:.2g}"))), 0)
    digits = f"{error:.1f}" if decimals == 1 else f"{error * 10**decimals:.0f}"
    return f"{mean:.{decimals}f}({digits})"


def strict(value: Any) -> Any:
    """Return plain values that strict JSON can hold: None stands for every number that is not finite."""
    if isinstance(value, Estimate):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {name: strict(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [strict(entry) for entry in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
