"""The umbrella windows of a folder. Each has a file with its flow, and once it is sampled with its draws too."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array
from jaxtyping import PRNGKeyArray

from lattice_flows.config.settings import Settings, flatten
from lattice_flows.device.compiling import on_chains
from lattice_flows.device.sizes import training_batch
from lattice_flows.device.streams import stream
from lattice_flows.device.trees import Packed
from lattice_flows.flows.base import accelerated
from lattice_flows.flows.build import build_flow
from lattice_flows.records import by_path
from lattice_flows.sampling.moves.base import Target
from lattice_flows.sampling.moves.proposals import log_weight_of_proposed
from lattice_flows.sampling.results import WindowDraws
from lattice_flows.sampling.window_chains import DRAWS_IN_A_CALL, WindowChains, window_action
from lattice_flows.storage import files
from lattice_flows.storage.attributes import WindowAttributes
from lattice_flows.theory import Phi4
from lattice_flows.theory.umbrella import Terrain, Umbrella, mean_of_sites
from lattice_flows.training.loop import Trainer
from lattice_flows.training.losses import reverse_kl
from lattice_flows.workflow.job import Interrupted, Job
from lattice_flows.workflow.model import described, flow_arrays, stored_flow

_DRAWS = "draws"
_FIRST_STEPS, _LEAST_STEPS, _MOST_STEPS = 2500, 300, 1500
_CALLS, _FIELDS = 64, 64  # of the proposals that say where a window lies


class Window(NamedTuple):
    number: int
    umbrella: Umbrella
    flow: Any
    mean: float  # of M, roughly
    spread: float
    height: float  # U at the mean, up to a constant
    variance: float  # of its flow's log-weights


class Windows:
    """Makes the windows in turn, or reads those that an earlier job made."""

    def __init__(self, theory: Phi4, settings: Settings, terrain: Terrain, folder: Path, job: Job) -> None:
        self._theory, self._settings, self._terrain, self._job = theory, settings, terrain, job
        self._folder, self._numbers = folder / "windows", itertools.count()

    def first(self) -> Window:
        umbrella, free = self._terrain.first()
        return self._window(
            umbrella, build_flow(free, seed=self._settings.seed, **self._settings.flow.to_dict()), _FIRST_STEPS
        )

    def following(self, last: Window, direction: int) -> Window:
        """The worse the last flow, the harder the fields are here, and the longer this one trains."""
        umbrella = self._terrain.following(last.umbrella, last.mean, last.spread, direction)
        return self._window(umbrella, last.flow, round(min(_LEAST_STEPS + _MOST_STEPS * last.variance, _MOST_STEPS)))

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.h5"

    def _seed(self, number: int) -> int:
        return int(np.random.SeedSequence([self._settings.seed, number]).generate_state(1)[0])

    def _window(self, umbrella: Umbrella, start: Any, steps: int) -> Window:
        number = next(self._numbers)
        if (path := self._path(number)).exists():
            content = files.load(path, WindowAttributes)
            self._check_same(path, content.attrs)
            centre, width, *figures = content.attrs.window
            return Window(number, Umbrella(centre, width), stored_flow(path, content, self._terrain.free), *figures)
        flow = self._trained(number, umbrella, start, steps)
        window = Window(number, umbrella, flow, *self._where(number, umbrella, flow))
        self._save(window, None)
        return window

    def _check_same(self, path: Path, attrs: WindowAttributes) -> None:
        here, there = (flatten(config) for config in (self._settings.with_theory(self._theory), attrs.config))
        if differing := [
            key for key in here | there if here.get(key) != there.get(key) and not key.startswith("sample.")
        ]:
            raise ValueError(f"{path.parent.parent} holds a potential with another {differing[0]}; use a new folder")

    def _trained(self, number: int, umbrella: Umbrella, start: Any, steps: int) -> Any:
        train, loss = self._settings.train, reverse_kl(window_action(self._theory, umbrella))
        assert train.learning_rate
        keys: Any = {"batch": train.batch or training_batch(self._theory.volume), "learning_rate": train.learning_rate}
        trainer = Trainer(start, loss, steps=train.steps or steps, seed=self._seed(number), **keys)
        with self._job.meter(f"window {number}, training") as show:
            while not trainer.done:
                self._stop_if_asked(number)
                trainer.advance()
                show(trainer.step, trainer.total, f"ESS {trainer.recent('ess'):.1%}")
        return trainer.model

    def _where(self, number: int, umbrella: Umbrella, flow: Any) -> tuple[float, float, float, float]:
        """The largest weights are capped, so that a single one cannot send the next window astray."""
        problem = Packed.of(Target(window_action(self._theory, umbrella), flow=accelerated(flow)))
        key = stream(self._seed(number), "audit")
        found = [on_chains(_proposed, problem, key, label, np.zeros(_FIELDS)) for label in range(_CALLS)]
        m, log_weight = map(np.concatenate, zip(*found, strict=True))
        log_weight = np.minimum(log_weight, np.quantile(log_weight, 0.99, method="higher"))
        weights, m = scipy.special.softmax(log_weight), np.nan_to_num(m)
        mean = float(weights @ m)
        spread = math.sqrt(weights @ (m - mean) ** 2)
        height = math.log(spread) - scipy.special.logsumexp(log_weight) - umbrella.bias(mean)
        return mean, spread, float(height), float(log_weight[np.isfinite(log_weight)].var())

    def draws(self, window: Window) -> WindowDraws:
        """Return the stored draws, unless more are asked for. The chains then start anew."""
        sample = self._settings.sample
        assert sample.chains and sample.thermalization is not None
        calls = math.ceil(sample.draws / (sample.chains * DRAWS_IN_A_CALL))
        with files.Reader(self._path(window.number), WindowAttributes) as reader:
            stored, before = reader.group(_DRAWS), reader.attrs.config["sample"]
        is_alike = (before["chains"], before["thermalization"]) == (sample.chains, sample.thermalization)
        if stored and is_alike and stored["magnetization"].shape[1] >= calls * DRAWS_IN_A_CALL:
            return WindowDraws(**stored)

        key, blocks = stream(self._seed(window.number), "sampling"), []
        chains = WindowChains(
            self._theory, window.umbrella, window.mean, window.flow, self._terrain.free, key, sample.chains
        )
        with self._job.meter(f"window {window.number}, sampling") as show:
            for call in range(-max(math.ceil(sample.thermalization / DRAWS_IN_A_CALL), 2), calls):
                self._stop_if_asked(window.number)
                blocks.append(chains.advance(tuning=call < -1))
                show(max(call + 1, 0), calls, f"M = {window.mean:.3g}")
        draws = WindowDraws(*(np.concatenate(series, 1) for series in zip(*blocks[-calls:], strict=True)))
        if not np.isfinite(draws.magnetization).all():
            raise FloatingPointError(
                f"a chain found no field of finite weight near M = {window.mean:.3g}; raise train.steps"
            )
        self._save(window, draws)
        return draws

    def _stop_if_asked(self, number: int) -> None:
        if self._job.expired:
            raise Interrupted(f"stopped in window {number}")

    def _save(self, window: Window, draws: WindowDraws | None) -> None:
        figures = [*window.umbrella, window.mean, window.spread, window.height, window.variance]
        attrs = WindowAttributes(
            **described(self._theory, self._settings, 0.0), plan=window.flow.plan_digest, window=figures
        )
        files.save(self._path(window.number), files.Content(attrs, flow_arrays(window.flow) | by_path({_DRAWS: draws})))


def _proposed(target: Target, key: PRNGKeyArray, like: Array) -> tuple[Array, Array]:
    phi, log_q = target.flow.sample(key, len(like))
    return mean_of_sites(phi), log_weight_of_proposed(target, phi, log_q)
