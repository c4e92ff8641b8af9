import jax
import mpmath
import numpy as np
import pytest

from lattice_flows.bijections import GaussianMixtureCDF, LogisticMixtureCDF, RationalQuadraticSpline

X = np.array([-1000, -30, -9, -2, -0.3, 0, 0.7, 1.5, 6, 30, 1000])
COMPONENTS = dict(logits=[0.0, 1.0], means=[-1.5, 1.0], scales=[0.5, 0.75])


def run(function, x):
    with jax.enable_x64(x.dtype == np.float64):
        return jax.device_get(jax.jit(function)(x))


@mpmath.workdps(60)
def mixture_by_hand(cdf, pdf, x):
    sign, weights = -1 if x > 0 else 1, [1 / (1 + mpmath.e), 1 / (1 + 1 / mpmath.e)]
    terms = list(zip(weights, COMPONENTS["means"], COMPONENTS["scales"], strict=True))
    log_tail = mpmath.log(sum(w * cdf(sign * (mpmath.mpf(x) - m) / s) for w, m, s in terms))
    y = sign * mpmath.findroot(lambda y: mpmath.log(mpmath.ncdf(y)) - log_tail, -mpmath.sqrt(-2 * log_tail))
    return float(y), float(mpmath.log(sum(w * pdf((mpmath.mpf(x) - m) / s) / s for w, m, s in terms) / mpmath.npdf(y)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    ("family", "cdf", "pdf"),
    [
        (GaussianMixtureCDF, mpmath.ncdf, mpmath.npdf),
        (LogisticMixtureCDF, mpmath.sigmoid, lambda u: mpmath.sigmoid(u) * mpmath.sigmoid(-u)),
    ],
    ids=["gaussian", "logistic"],
)
def test_mixtures_are_exact_far_into_the_tails(family, cdf, pdf, dtype, tolerance):
    bijection, x = family(**COMPONENTS), X.astype(dtype)
    y, log_dydx = np.transpose([mixture_by_hand(cdf, pdf, float(value)) for value in x])
    np.testing.assert_allclose(run(bijection.forward, x), [y, log_dydx], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(run(bijection.inverse, y.astype(dtype)), [x, -log_dydx], rtol=tolerance, atol=tolerance)


def test_the_clamp_is_only_for_gaussianizing():
    bijection = GaussianMixtureCDF([0.0], [0.0], [1.0])
    np.testing.assert_allclose(
        bijection.gaussianize(np.array([-30, 1, 30.0]), clamp=1e-3), [-3.090232, 1, 3.090232], 1e-5
    )


@pytest.mark.parametrize("knots", [3, 4])
def test_a_spline_meets_its_knots_and_has_identity_tails(knots):
    x, y = np.array([-2, 0.5, 1, 3.0]), np.array([-2, -1, 2.5, 3.0])
    x, y = (np.delete(a, range(2, 6 - knots)) for a in (x, y))
    slopes = [0.2, 4.0][: knots - 2]
    spline = RationalQuadraticSpline(x, y, slopes)
    points, images = np.append(x, [-300, 300]), np.append(y, [-300, 300])
    log_slopes = np.log([1, *slopes, 1, 1, 1])
    np.testing.assert_allclose(run(spline.forward, points), [images, log_slopes], atol=1e-14)
    np.testing.assert_allclose(run(spline.inverse, images), [points, -log_slopes], atol=1e-14)
    # Halfway through the first bin, by equation 4 of Durkan et al.
    assert run(spline.forward, np.array(-0.75))[0] == pytest.approx(-2 + (0.4 + 1) / (4 * 0.4 + 1.2 - 0.8))


def test_a_steep_spline_has_finite_gradients_on_its_knots_and_far_outside():
    raw = 20 * np.random.default_rng(0).choice([-1, 1], (23, 1)).astype(np.float32)

    def total(raw):
        spline = RationalQuadraticSpline.from_raw(raw[:12], raw[12:])
        x, y = (jax.numpy.hstack([*knots, -400.0, 400.0]) for knots in (spline.x, spline.y))
        return sum(spline.forward(x)).sum() + sum(spline.inverse(y)).sum()

    assert np.isfinite(run(jax.grad(total), raw)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RationalQuadraticSpline([0, 2, 1], [0, 0.5, 1], [1]), "must both rise"),
        (lambda: RationalQuadraticSpline([0, 1], [0, 2], []), "to one last"),
        (lambda: RationalQuadraticSpline([0, 1, 2], [0, 1, 2], [0]), "slopes is 0"),
        (lambda: GaussianMixtureCDF([0, 0], [0], [1]), "for each component"),
    ],
)
def test_errors_name_the_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
