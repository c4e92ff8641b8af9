"""Every shipped model samples its theory, alone and at the ESS that the manual gives."""

import math
import re
from pathlib import Path

import jax
import pytest

import lattice_flows as lf
import truth
from lattice_flows.config.presets import pretrained
from support import assert_agrees

PERFORMANCE = (Path(__file__).parents[2] / "docs" / "performance.md").read_text(encoding="utf-8")


def published_ess(name):
    return float(re.search(rf"\| `{name}` \|.*?([\d.]+)%", PERFORMANCE)[1]) / 100


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in pretrained() if math.prod(lf.info(name).facts["shape"]) <= 2**14])
def test_a_shipped_model_samples_its_theory(name):
    model = lf.load_model(name)
    result = lf.analyze(lf.sample(model, draws=16_000, seed=5, progress=False))
    assert (result.diagnostics.algorithm, result.problems) == ("flow", [])
    assert 1 - result.diagnostics.ess == pytest.approx(1 - published_ess(name), rel=0.25, abs=0.004)
    assert_agrees(
        result,
        truth.of_preset(name, model.theory.to_dict()) | {"schwinger_dyson": float(model.theory.components)},
        0.05,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in pretrained() if math.prod(lf.info(name).facts["shape"]) > 2**14])
def test_a_large_shipped_model_has_weights_of_the_right_spread(name):
    """A whole run is for the benchmark. Where log w is Gaussian, its variance is −log ESS."""
    model = lf.load_model(name)
    with jax.enable_x64(True):
        phi, log_q = jax.device_get(model.flow.sample(jax.random.key(0), 64))
    log_weight = -model.theory.action(phi.astype(float)) - log_q
    assert 0.4 < log_weight.var() / -math.log(published_ess(name)) < 2


def test_all_presets_together_stay_small():
    assert sum(path.stat().st_size for path in pretrained().values()) < 15e6
