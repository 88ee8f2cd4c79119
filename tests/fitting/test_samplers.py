"""The samplers, compared with closed-form and quadrature posteriors and with each other."""

import signal
import threading
from contextlib import suppress

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesrobust as br
from bayesrobust.inference.metric import DenseMetric, Ellipsoid
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.proposal import Proposal
from bayesrobust.inference.samplers.draws import SamplerContext, WalkerHistory, run_until_converged
from bayesrobust.inference.samplers.sequential import SmcSampler
from bayesrobust.numerics.convergence import compute_convergence_stats, compute_mean_ess
from bayesrobust.numerics.importance import resample_systematic
from bayesrobust.progress import Progress
from tests.cases import LIKELIHOODS, simulate_skewed_table, simulate_table

NUMPY_SAMPLERS = ["auto", "sequential", "hamiltonian", "emcee"]
CLASSIC_OPTIONS = {"yerr": "e", "scatter": False, "priors": "flat"}
# The nuisance model on line20, by quadrature.
EXACT_MEAN, EXACT_SD = np.array([31.324, 0.46835]), np.array([1.614, 0.03771])
EXACT_PROBABILITY = np.r_[
    [0.084, 1, 0.070, 0.128, 0.079, 1, 0.192, 0.122, 0.093, 0.076],
    [0.113, 0.064, 0.076, 0.111, 0.068, 0.087, 0.079, 0.076, 1, 0.089],
]


@pytest.fixture(params=[*NUMPY_SAMPLERS, pytest.param("pymc", marks=pytest.mark.slow)])
def sampler(request, monkeypatch, force_hamiltonian_sampler):
    """Return a value for ``sampler=``, and force "auto" to use the algorithm in the parameter."""
    if request.param == "hamiltonian":
        force_hamiltonian_sampler()
    elif request.param == "sequential":
        monkeypatch.setattr("bayesrobust.inference.samplers.independence._MIN_EFFICIENCY", 2)
    return "auto" if request.param in ("sequential", "hamiltonian") else request.param


@pytest.mark.parametrize("marginalize", [True, False])
def test_line20_matches_quadrature(sampler, marginalize):
    likelihood = br.Nuisance(sigma_b=50, marginalize=marginalize)
    fit = br.fit(
        "y ~ x", br.datasets.load("line20"), likelihood, **CLASSIC_OPTIONS, sampler=sampler, seed=1
    )
    summary = fit.summary()
    assert fit.diagnostics.ok
    assert fit.diagnostics.sampler == sampler
    assert np.all(np.abs(summary["mean"] - EXACT_MEAN) < 0.1 * EXACT_SD)
    np.testing.assert_allclose(summary["sd"], EXACT_SD, rtol=0.1)
    np.testing.assert_allclose(fit.outlier_probability, EXACT_PROBABILITY, atol=0.02)
    g = fit.idata.posterior["g"].mean(["chain", "draw"])
    np.testing.assert_allclose(g, (2 - EXACT_PROBABILITY) / 3, atol=0.025)
    assert set(fit.idata.children) == {
        "constant_data",
        "posterior",
        "observed_data",
        "sample_stats",
        "log_likelihood",
        "log_prior",
    }
    statistics = {"lp", "diverging", *(["energy"] if sampler == "pymc" else [])}
    assert set(fit.idata.sample_stats.data_vars) == statistics
    assert fit.idata.posterior["beta"].sizes == {"chain": 4, "draw": 1000, "term": 2}


@pytest.mark.parametrize(
    ("sampler", "algorithm"),
    [("auto", "independence"), ("sequential", "sequential"), ("hamiltonian", "hamiltonian")],
    indirect=["sampler"],
)
def test_stored_log_density_matches_the_posterior(sampler, algorithm):
    model = br.Model("y ~ x", br.datasets.load("line60"), "student_t")
    fit = model.sample(sampler, seed=1)
    assert fit.diagnostics.algorithm == algorithm
    expected = model.posterior.log_density(model.spec.layout.to_theta(fit.draws))
    np.testing.assert_allclose(fit.trace.log_density.ravel(), expected, atol=1e-3)


def test_competing_modes_are_sampled_in_proportion(sampler):
    fit = br.fit(
        "y ~ x",
        br.datasets.load("two_lines"),
        "nuisance",
        **CLASSIC_OPTIONS,
        sampler=sampler,
        seed=2,
    )
    assert float((fit.idata.posterior["beta"].sel(term="x") > 0).mean()) == pytest.approx(
        0.663, abs=0.04
    )
    assert fit.modes["weight"].tolist() == pytest.approx([0.663, 0.337], abs=0.04)
    assert fit.modes["x"].tolist() == pytest.approx([1.9, -1.95], abs=0.1)
    assert fit.diagnostics.ok
    assert not fit.diagnostics.trustworthy
    assert "has two modes" in fit.diagnostics.messages[0]


@pytest.mark.parametrize("sampler", [*NUMPY_SAMPLERS, "pymc"], indirect=True)
def test_gaussian_matches_its_closed_form_in_five_dimensions(sampler):
    """This model compiles quickly, so it also covers the PyMC sampler in the quick suite."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 4)) @ (np.eye(4) + 0.8) * [1e3, 1, 1e-3, 20] + [5e4, 0, 1, -3]
    e = rng.uniform(50, 200, 40)
    data = pd.DataFrame(X, columns=list("abcd")).assign(
        y=X @ [0.1, 30, 4e4, -2] + e * rng.normal(size=40), e=e
    )
    weighted = np.column_stack([np.ones(40), X]) / e[:, None]
    mean, root = np.linalg.lstsq(weighted, data.y / e)[0], np.linalg.qr(weighted, mode="r")
    fit = br.fit("y ~ a + b + c + d", data, "gaussian", **CLASSIC_OPTIONS, sampler=sampler, seed=3)
    whitened = (fit.idata.posterior["beta"].to_numpy().reshape(-1, 5) - mean) @ root.T
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(5), atol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture", "student_t"])
def test_samplers_agree_with_nuisance_parameters(sampler, name):
    model = br.Model("y ~ x + z", simulate_table(), LIKELIHOODS[name], yerr="e")
    # The SMC weight of a minor mode has more error than the ESS implies, so runs are averaged.
    fit = model.sample(sampler, draws=2000, seed=4)
    seeds = range(6, 13) if fit.diagnostics.algorithm == "sequential" else ()
    summaries = [fit.summary(0.8), *(model.sample(draws=2000, seed=s).summary(0.8) for s in seeds)]
    reference = br.fit(
        "y ~ x + z", simulate_table(), LIKELIHOODS[name], yerr="e", draws=4000, seed=5
    )
    actual, expected = sum(summaries) / len(summaries), reference.summary(0.8)
    for column in ("lower", "upper"):
        assert np.all(
            np.abs(actual[column] - expected[column])
            < 0.12 * (expected["upper"] - expected["lower"])
        )
    np.testing.assert_allclose(fit.outlier_probability, reference.outlier_probability, atol=0.05)


@pytest.mark.parametrize("sampler", ["auto", "emcee", pytest.param("pymc", marks=pytest.mark.slow)])
def test_recorded_seed_reproduces_draws_without_changing_global_state(sampler):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    model = br.Model("y ~ x", br.datasets.load("line20"), "nuisance", **CLASSIC_OPTIONS)
    first = model.sample(sampler)
    assert first.idata.posterior.equals(model.sample(sampler, seed=first.seed).idata.posterior)
    assert np.array_equal(state, np.random.get_state()[1])  # noqa: NPY002


def test_keyboard_interrupt_propagates_during_compilation(monkeypatch, request):
    released = threading.Event()
    # A shell starts background jobs with this signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def compile_until_released(*_, **__):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        with suppress(KeyboardInterrupt):  # as Numba does
            released.wait(30)

    monkeypatch.setattr("nutpie.compile_pymc_model", compile_until_released)
    with pytest.raises(KeyboardInterrupt):
        br.fit("y ~ x", br.datasets.load("line20"), "gaussian", sampler="pymc")
    released.set()


def test_smc_matches_the_quantiles_of_a_banana_distribution():
    class Banana:
        """x is Normal(0, 3), and y is x squared plus Normal(0, 0.5)."""

        ndim, n = 2, 10

        def log_density(self, theta):
            x, y = theta.T
            return -0.5 * (x / 3) ** 2 - 0.5 * ((y - x**2) / 0.5) ** 2

    context = SamplerContext(
        Banana(), 4, np.random.default_rng(1), Progress(False), lambda theta: theta
    )
    initial_proposal = Proposal.from_ellipsoid(
        Ellipsoid(np.zeros(2), DenseMetric(np.diag([3, 0.5]))), 5.0
    )
    run = run_until_converged(context, SmcSampler(context, initial_proposal), 2000)
    x, y = run.constrained_draws.reshape(-1, 2).T
    levels = np.array([0.025, 0.16, 0.5, 0.84, 0.975])
    for scores in (x / 3, (y - x**2) / 0.5):
        fractions_below = np.mean(scores[:, None] < stats.norm.ppf(levels), axis=0)
        assert np.all(
            np.abs(fractions_below - levels) < 4 * np.sqrt(levels * (1 - levels) / run.min_ess)
        )
    assert run.has_converged


def test_longer_run_continues_the_shorter_run():
    context = SamplerContext(None, 2, None, Progress(False), None)
    history, step_count = WalkerHistory(context, 3), [0]

    def collect_draws(length_multiplier):
        def advance_walkers():
            step_count[0] += length_multiplier
            return np.full((6, 1), step_count[0]), np.arange(6), np.zeros(6, bool)

        return history.collect_draws(advance_walkers, 12, length_multiplier)

    assert collect_draws(1).theta[0, :, 0].tolist() == [1, 2, 3, 4] * 3
    assert (longer := collect_draws(2)).theta[1, :, 0].tolist() == [2, 4, 6, 8] * 3
    assert longer.log_density.ravel().tolist() == np.repeat(range(6), 4).tolist()


def test_systematic_resampling_counts_are_within_one_of_expected():
    rng = np.random.default_rng(0)
    weights = np.append(rng.dirichlet(np.full(50, 0.3)), 0)
    with np.errstate(divide="ignore"):
        indices = resample_systematic(np.log(weights), 1000, rng)
    assert np.all(np.abs(np.bincount(indices, minlength=51) - 1000 * weights) < 1)


@pytest.mark.slow
def test_samplers_agree_on_flexible_inliers_and_multiple_candidates():
    multimodal = br.Model("y ~ x", br.datasets.load("two_lines"))
    skewed = br.Model("y ~ x + z", simulate_skewed_table(100))
    assert multimodal.spec.model_indicator is not None
    assert "skew" in skewed.parameter_names
    # The multimodal posterior has heavy tails, so its quantiles need more draws.
    for model, sampler, draws in ((multimodal, "emcee", 8000), (skewed, "pymc", 1000)):
        expected, actual = (
            model.sample(name, draws=draws, seed=1, progress=False).summary(0.8)
            for name in ("auto", sampler)
        )
        bounds = ["lower", "upper"]
        assert np.all(
            (expected[bounds] - actual[bounds]).abs().max(axis=1)
            < 0.15 * (expected.upper - expected.lower)
        )


def test_nonconvergence_warns_and_starts_the_summary(monkeypatch):
    monkeypatch.setattr("bayesrobust.inference.samplers.draws.MAX_R_HAT", 0.5)
    monkeypatch.setattr(
        "bayesrobust.inference.samplers.ensemble.EmceeSampler.max_length_multiplier", 1
    )
    with pytest.warns(br.ConvergenceWarning, match="NOT CONVERGED"):
        fit = br.fit("y ~ x", br.datasets.load("line20"), "gaussian", sampler="emcee", seed=1)
    assert not fit.diagnostics.ok
    assert repr(fit).startswith("NOT CONVERGED")


@pytest.mark.parametrize(("name", "formula"), [("stackloss", "stack.loss ~ ."), ("wood", "y ~ .")])
@pytest.mark.parametrize("seed", [19, 37])
def test_converged_fit_has_sufficient_tail_ess(name, formula, seed):
    fit = br.fit(formula, br.datasets.load(name), seed=seed, progress=False)
    tails = az.ess(fit.idata, method="tail", prob=(0.05, 0.95)).to_dataset()
    assert fit.diagnostics.converged
    assert min(float(ess.min()) for ess in tails.values()) > 380


def test_short_run_is_extended_to_the_minimum_ess():
    fit = br.fit("y ~ x", br.datasets.load("line60"), draws=20, chains=2, seed=1)
    assert fit.summary()["ess"].min() >= 400


def test_progress_is_shown_only_after_the_delay(capsys, monkeypatch):
    monkeypatch.setattr("bayesrobust.progress._is_stderr_interactive", lambda: True)
    data = br.datasets.load("line60")
    br.fit("y ~ x", data, seed=1)
    monkeypatch.setattr("bayesrobust.progress._DELAY_SECONDS", 0.0)
    br.fit("y ~ x", data, seed=1, progress=False)
    assert capsys.readouterr() == ("", "")
    br.fit("y ~ x", data, seed=1)
    assert "Sampling" in capsys.readouterr().err


def test_convergence_statistics_match_arviz():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(4, 1000, 3))
    for step in range(1, 1000):
        draws[:, step] += [0.0, 0.8, 0.5] * draws[:, step - 1]
    draws[0, :, 2] *= 2
    draws[:, 1::2, 0] = draws[:, ::2, 0]  # ties, as after rejected proposals
    ess, tail_ess, r_hat = compute_convergence_stats(draws)
    expected = [az.ess(draws[..., j], method="tail", prob=(0.05, 0.95)) for j in range(3)]
    np.testing.assert_allclose(tail_ess, expected, rtol=0.05)
    np.testing.assert_allclose(ess, [az.ess(draws[..., j]) for j in range(3)], rtol=0.02)
    np.testing.assert_allclose(r_hat, [az.rhat(draws[..., j]) for j in range(3)], rtol=1e-9)
    expected = [az.ess(draws[..., j], method="mean") for j in range(3)]
    np.testing.assert_allclose(compute_mean_ess(draws), expected, rtol=0.1)


def test_arviz_accepts_the_inference_data():
    fit = br.fit("y ~ x", br.datasets.load("line60"), seed=1)
    expected = az.summary(fit.idata, var_names="beta", round_to="none")
    np.testing.assert_allclose(expected["mean"], fit.params)
    assert np.isfinite(az.loo(fit.idata).elpd)
    az.plot_trace(fit.idata, var_names="beta")
    az.plot_ppc_dist(fit.posterior_predictive(20), kind="ecdf", num_samples=10)


def test_yeo_johnson_proposal_integrates_a_skewed_density():
    class LogGammas:
        """The logs of two Gamma(1) variables, mixed linearly. Its mass is 1 / 3."""

        ndim, n = 2, 10

        def log_density(self, theta):
            x = theta @ np.array([[3.0, 0.0], [1.0, 1.0]])
            return np.sum(x - np.exp(np.minimum(x, 50)), axis=1)

    target, metric = LogGammas(), DenseMetric(np.linalg.inv([[3.0, 1.0], [0.0, 1.0]]))
    proposal = Proposal.from_modes(target, [Mode(np.zeros(2), metric, -2.0, True, True)])
    theta = proposal.sample_points(40_000, np.random.default_rng(0))
    weights = np.exp(target.log_density(theta) - proposal.log_density(theta))
    assert weights.mean() == pytest.approx(1 / 3, rel=0.015)
    assert weights.std() < 0.6 * weights.mean()


def test_metric_adapts_to_collinear_draws_of_much_larger_scale():
    rng = np.random.default_rng(0)
    theta = 1e10 * rng.normal(size=(200, 1)) * rng.normal(size=8)
    adapted = DenseMetric(np.eye(8)).adapt_to_draws(theta, np.zeros_like(theta))
    assert np.isfinite(DenseMetric(np.eye(8)).adapt_to_draws(theta, theta[::-1, ::-1]).factor).all()
    direction = theta[0] / np.linalg.norm(theta[0])
    assert 1 < np.linalg.norm(adapted.transform_gradient(direction)) < np.inf
