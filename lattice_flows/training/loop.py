"""The training loop: its schedule, its length, and its recovery from divergence.

    learning rate     ╱‾‾‾‾‾╲            It rises, holds, and falls linearly to zero.
                     ╱       ╲
                    0 50  200  steps

Training keeps two earlier copies of its weights. If the loss leaps, the newer may have been on its way to that
already, so it goes back to the older, at half the rate.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from lattice_flows.device.mesh import SHARED, place
from lattice_flows.device.streams import stream
from lattice_flows.device.trees import from_named, named
from lattice_flows.training.losses import Loss
from lattice_flows.training.step import STEPS_IN_A_CALL, Learnt, Stepper

PILOT = 200
"""Steps at the full learning rate, after which an open length is chosen."""
HISTORY = ("loss", "variance", "ess")
_WARM_UP = 50  # steps, in which the optimizer learns the gradients' sizes
_REVIEW = 50  # steps between copies of the weights; also those over which the loss is judged
_MAX_SETBACKS = 8  # the rate has then fallen 256-fold, so it is not the cause


class _Progress(NamedTuple):
    """The names of the fields are those in a checkpoint."""

    weights: Learnt  # with the optimizer's memory
    candidate: Learnt  # as they stood at the last review
    fallback: Learnt  # from the review before, and sound since
    step: int
    steps: int  # 0 while still open
    setbacks: int
    sound_loss: float  # the lowest limit yet; a loss above it has diverged


class Trainer:
    """Minimizes a loss over the `nnx.Param`s of any model, a few steps at a time.

    `steps` is a number, or a function that chooses it from the loss's variance at the end of the pilot; that must
    be at least 5·PILOT, so that giving the chosen number repeats the run. In `first_steps` further steps before
    those, only the parameters that `first` names move.
    """

    def __init__(
        self,
        model: nnx.Module,
        loss: Loss,
        *,
        steps: int | Callable[[float], int],
        batch: int,
        learning_rate: float,
        seed: int = 0,
        first: Collection[str] = (),
        first_steps: int = 0,
    ) -> None:
        self._stepper = Stepper(model, loss, batch, stream(seed, "training"))
        self.batch = self._stepper.batch
        self._choose, self._rate, self._first_steps = steps, learning_rate, first_steps
        self._early = np.array([name in first for name in self._stepper.names])
        start = self._stepper.initial
        self._state = _Progress(start, start, start, 0, 0 if callable(steps) else steps, 0, math.inf)
        self._rows: list[list[float]] = []

    @property
    def step(self) -> int:
        """The steps taken, early ones included."""
        return min(self._state.step, self.total or self._state.step)

    @property
    def steps(self) -> int | None:
        """The length of the main stage, once it is known."""
        return int(self._state.steps) or None

    @property
    def total(self) -> int | None:
        return self.steps and self._first_steps + self.steps

    @property
    def done(self) -> bool:
        return self.step == self.total

    @property
    def model(self) -> Any:
        """A copy of the model as trained so far."""
        return self._stepper.model(self._state.weights)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The mean and variance of the samples' losses at each step, and the ESS of exp(−loss)."""
        return dict(zip(HISTORY, np.reshape(self._rows[: self.step], (-1, len(HISTORY))).T, strict=True))

    def recent(self, name: str, steps: int = _REVIEW) -> float:
        """Return the median of one entry of the history over the last steps."""
        values = [row[HISTORY.index(name)] for row in self._rows[-steps:]]
        return float(np.median(np.nan_to_num(values, nan=np.inf, posinf=np.inf)))

    def choose_steps(self, choose: Callable[[float], int]) -> None:
        """Fix the length before the first step, from the variance of the losses as they are then."""
        rates = np.zeros((STEPS_IN_A_CALL, len(self._stepper.names)))
        with np.errstate(all="ignore"):
            variance = self._stepper.advance(self._state.weights, 0, rates)[1].var()
        self._state = self._state._replace(steps=choose(float(np.nan_to_num(variance, nan=np.inf))))

    def advance(self) -> None:
        """Take a few steps."""
        state = self._state
        rates = self._rates(state.step + np.arange(STEPS_IN_A_CALL))
        weights, losses = self._stepper.advance(state.weights, state.step, rates)
        with np.errstate(all="ignore"):
            w = np.exp(losses.min(1, keepdims=True) - losses)
            ess = w.mean(1) ** 2 / (w * w).mean(1)
            self._rows[state.step :] = np.stack([losses.mean(1), losses.var(1), ess], 1).tolist()
        state = state._replace(weights=weights, step=state.step + STEPS_IN_A_CALL)
        if not state.steps and state.step >= self._first_steps + PILOT:
            assert callable(self._choose)
            state = state._replace(steps=self._choose(self.recent("variance")))
        self._state = self._reviewed(state)

    def _reviewed(self, state: _Progress) -> _Progress:
        """Go back to sound weights, at half the learning rate, if the loss has risen far above its best."""
        if not self.recent("loss", STEPS_IN_A_CALL) < state.sound_loss:
            if state.setbacks == _MAX_SETBACKS:
                raise FloatingPointError(
                    f"training diverged {_MAX_SETBACKS} times; check that the action is finite and bounded below, "
                    "or lower train.learning_rate"
                )
            return state._replace(weights=state.fallback, candidate=state.fallback, setbacks=state.setbacks + 1)
        if state.step % _REVIEW and state.step > STEPS_IN_A_CALL:
            return state
        # Noise never lifts the loss by ten times its samples' spread, plus 10. But the first optimizer steps may shake
        # a model that was good already, so the first bar is more generous.
        loss, spread = self.recent("loss"), math.sqrt(self.recent("variance"))
        bar = loss + 10 * spread + (10 if state.step > STEPS_IN_A_CALL else 100 + abs(loss))
        return state._replace(candidate=state.weights, fallback=state.candidate, sound_loss=min(state.sound_loss, bar))

    def _rates(self, numbers: np.ndarray) -> np.ndarray:
        """Rise, hold for a fifth of the run but no longer than the pilot, then fall linearly."""
        main, steps = numbers - self._first_steps, self.steps or 5 * PILOT
        rise = np.minimum((np.where(main < 0, numbers, main) + 1) / _WARM_UP, 1)
        fall = np.clip((steps - main) / (steps - min(PILOT, steps // 5)), 0, 1)
        fall = fall if self.steps else np.ones(len(numbers))
        moving = np.where(main[:, None] < 0, self._early, True)
        return self._rate * 0.5**self._state.setbacks * (rise * fall)[:, None] * moving

    def export(self) -> dict[str, np.ndarray]:
        """Return all that `restore` needs to go on exactly as this trainer would."""
        arrays = {name: np.asarray(leaf) for name, leaf in named(self._state).items()}
        return arrays | {"history": np.reshape(self._rows[: self._state.step], (-1, len(HISTORY)))}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        state = from_named(self._state, arrays)
        self._state = _Progress(*place(state[:3], SHARED), *(number.item() for number in state[3:]))
        self._rows = arrays["history"].tolist()


def fit(
    model: nnx.Module, loss: Loss, *, steps: int, batch: int = 256, learning_rate: float = 0.01, seed: int = 0
) -> tuple[Any, dict[str, np.ndarray]]:
    """Return a trained copy of any model, and the history of its training."""
    if not callable(loss):
        raise TypeError(f"fit takes forward_kl(samples) or reverse_kl(action) as its loss, not a {type(loss).__name__}")
    if steps < 1:
        raise ValueError(f"steps is {steps}; make it positive")
    trainer = Trainer(model, loss, steps=steps, batch=batch, learning_rate=learning_rate, seed=seed)
    while not trainer.done:
        trainer.advance()
    return trainer.model, trainer.history
