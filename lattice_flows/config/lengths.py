"""How long to train, where the configuration does not say. The numbers were found by trial."""

import math

import numpy as np

_MAX_STEPS = 12_000
_TYPICAL_ERROR = 1.5e-5  # ε = var(log w)/V


def adapting_steps(variance: float, *, volume: int, draws: int, is_new_lattice: bool) -> int:
    """Choose how long to train a flow that starts from another, given its var(log w) and the draws that it is for.

    The further off it starts, the more steps it needs. Beyond that, training pays while it takes less time than the
    rejections that it spares. Those are a share √(ε V) of all draws, and a step costs as much as 150 draws.
    """
    needed = np.clip(100 + 2500 * math.sqrt(variance / volume), 600 if is_new_lattice else 0, 1000)
    paying = draws * min(math.sqrt(_TYPICAL_ERROR * volume), 1) / 150
    return 50 * round(min(max(needed, paying), _MAX_STEPS) / 50)


def training_steps(variance: float, *, cost: float) -> int:
    """Choose the length of training from var(log w) after the pilot; `cost` is one step's work, in sites drawn.

    The worse the flow, the longer it trains: up to 12,000 steps, or about 10⁹ sites drawn, which take one core four
    minutes. But it always takes 1,000 steps, however long those last.
    """
    affordable = min(1.2e9 / cost, _MAX_STEPS)
    return 100 * round(max(min(4000 * variance, affordable), 1000) / 100)
