"""Timed runs of other packages, for the speed benchmarks.

The PyMC and JAGS models use the cheapest outlier model, a mixture of two Normals. The PyMC
regression standardizes its predictors.
"""

import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import arviz as az
import emcee
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

JAGS_SCRIPT = """
suppressMessages({library(rjags); library(parallel)}); load.module("glm", quiet = TRUE)
table <- as.matrix(read.csv(commandArgs(TRUE)[1], header = FALSE)); p <- ncol(table) - 1
code <- "model {
  mu <- X %*% beta
  for (i in 1:length(y)) {
    is_outlier[i] ~ dbern(share)
    y[i] ~ dnorm(mu[i], tau / (1 + is_outlier[i] * excess))
  }
  for (j in 1:p) { beta[j] ~ dnorm(0, 1e-4) }
  tau ~ dgamma(0.01, 0.01); share ~ dbeta(1, 4); excess ~ dlnorm(4, 0.5) T(8,)
}"
start_time <- Sys.time()
chains <- mclapply(1:2, mc.cores = 2, function(seed) {
  data <- list(X = table[, 1:p], y = table[, p + 1], p = p)
  start <- list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = seed)
  model <- jags.model(textConnection(code), data, start, n.adapt = 200, quiet = TRUE)
  as.matrix(coda.samples(model, c("beta", "excess", "share", "tau"), 2000, progress.bar = "none"))
})
seconds <- as.numeric(Sys.time() - start_time, units = "secs")
cat(jsonlite::toJSON(list(seconds = seconds, chains = chains), digits = NA))
"""


@dataclass(frozen=True)
class TimedRun:
    """Posterior draws, their minimum ESS, and the time to produce them.

    `coefficients` has shape (draws, terms). `sampling_seconds` excludes building and compiling.
    """

    coefficients: np.ndarray
    ess: float
    seconds: float
    sampling_seconds: float | None = None

    @property
    def ess_per_second(self):
        return self.ess / self.seconds


def compute_min_ess(posterior):
    """Compute the minimum bulk or tail effective sample size over all parameters."""
    tables = az.ess(posterior), az.ess(posterior, method="tail", prob=(0.05, 0.95))
    return min(float(values.min()) for table in tables for values in table.data_vars.values())


def _flatten_chains(draws):
    return np.asarray(draws).reshape(-1, draws.shape[-1])


def time_nutpie(build_model, chains, start=None):
    """Time building, compiling and sampling a PyMC model, with warm compilation caches."""
    options = {"initial_points": start, "jitter_rvs": set()} if start else {}
    nutpie.compile_pymc_model(build_model(), **options)
    start_time = time.perf_counter()
    compiled = nutpie.compile_pymc_model(build_model(), **options)
    compiled_time = time.perf_counter()
    trace = nutpie.sample(
        compiled, chains=chains, cores=2, seed=1, progress_bar=False, save_warmup=False
    )
    end_time = time.perf_counter()
    beta, ess = _flatten_chains(trace.posterior["beta"]), compute_min_ess(trace.posterior)
    return TimedRun(beta, ess, end_time - start_time, end_time - compiled_time)


def build_mixture_logp(residual, scale, prior_scale=1.0, normal_logp=None):
    """Build each row's log density under a mixture of an inlier Normal and a wider Normal."""
    normal_logp = normal_logp or (lambda r, s: -0.5 * (r / s) ** 2 - pt.log(s))
    fraction = pm.Beta("outlier_fraction", 1, 4)
    excess_scale = pm.LogNormal("excess_scale", np.log(4 * prior_scale), 1)
    inlier_logp = pt.log1p(-fraction) + normal_logp(residual, scale)
    outlier_logp = pt.log(fraction) + normal_logp(residual, 4 * scale + excess_scale)
    return pt.logaddexp(inlier_logp, outlier_logp)


def build_regression_model(X, y, leverage_rows=None):
    """Build the PyMC mixture regression for a design `X` whose first column is the intercept.

    The rows indexed by `leverage_rows` get an additional Student-t component.
    """
    means, sds = np.r_[0, X[:, 1:].mean(axis=0)], np.r_[1, X[:, 1:].std(axis=0)]
    with pm.Model() as model:
        standardized_beta = pm.Normal("standardized_beta", 0, 100 * y.std(), shape=X.shape[1])
        slopes = standardized_beta / sds
        pm.Deterministic("beta", slopes[0].inc(-slopes @ means))
        residual = y - ((X - means) / sds) @ standardized_beta
        iqr = np.subtract(*np.percentile(y, [75, 25]))
        logp = build_mixture_logp(residual, pm.HalfCauchy("sigma", y.std()), iqr / 4)
        if leverage_rows is not None:
            fraction = pm.Beta("cluster_fraction", 1, 1)
            offset = pm.Normal("cluster_offset", 0, 30)
            cluster = pm.StudentT.dist(3, mu=offset, sigma=pm.LogNormal("cluster_scale", 2, 1))
            # The Normal components omit their constant, -log(2 pi) / 2.
            cluster_logp = pm.logp(cluster, residual[leverage_rows]) + 0.5 * np.log(2 * np.pi)
            leverage_logp = pt.logaddexp(
                pt.log1p(-fraction) + logp[leverage_rows], pt.log(fraction) + cluster_logp
            )
            logp = logp[leverage_rows].set(leverage_logp)
        pm.Potential("y", logp.sum())
    return model


def build_feature_model(feature, data):
    """Build the model of `benchmarks.features` named `feature` directly in PyMC."""
    x, y = data.x.to_numpy(), data.y.to_numpy()
    with pm.Model() as model:
        beta = pm.Normal(
            "beta",
            [10, 1] if feature == "curve" else 0,
            [20, 0.5] if feature == "curve" else 20,
            shape=2,
        )
        scale = pm.HalfCauchy("sigma", 1)
        residual, normal_logp = y - beta[0] - beta[1] * x, None
        if feature == "curve":
            residual = y - beta[0] * (1 - pt.exp(-beta[1] * x))
        elif feature == "errors in x":
            true_x_mean, true_x_sd = pm.Normal("true_x_mean", 0, 10), pm.HalfCauchy("true_x_sd", 1)
            pm.Normal("x", true_x_mean, pt.sqrt(true_x_sd**2 + 1), observed=x)
            reliability = true_x_sd**2 / (true_x_sd**2 + 1)
            residual = y - beta[0] - beta[1] * (true_x_mean + reliability * (x - true_x_mean))
            scale = pt.sqrt(scale**2 + beta[1] ** 2 * reliability)
        elif feature == "limits":
            observed_rows = np.flatnonzero(data.limit == 0)
            censored_rows = np.flatnonzero(data.limit)

            def build_censored_logp(r, s):
                normal = pm.Normal.dist(0, s)
                return pt.concatenate(
                    [pm.logp(normal, r[observed_rows]), pm.logcdf(normal, r[censored_rows])]
                )

            normal_logp = build_censored_logp
        elif feature.startswith("group"):
            covariates = {"intercepts": 1}
            if "slopes" in feature:
                covariates["slopes"] = x - np.median(x)
            for name, z in covariates.items():
                effects = pm.Normal(
                    name, 0, pm.HalfNormal(f"{name}_sd", 5), shape=int(data.g.max()) + 1
                )
                residual = residual - effects[data.g.to_numpy()] * z
        elif feature == "changing scatter":
            scale = scale * pt.exp(pm.Normal("trend", 0, 1.5) * (x - np.median(x)))
        elif feature == "autocorrelation":
            rho, z = pm.Uniform("rho", -1, 1), residual / scale
            mean, variance = 0.0, 1.0
            for lagged in (z[:-2], z[1:-1]):
                inlier_weight = pt.sigmoid((9 - (lagged - mean) ** 2 / variance) / 2)
                variance = 1 - rho**2 * (
                    1 - (1 - inlier_weight) * (variance + inlier_weight * (lagged - mean) ** 2)
                )
                mean = rho * (mean + inlier_weight * (lagged - mean))
            residual, scale = (z[2:] - mean) * scale, scale * pt.sqrt(variance)
        pm.Potential("y", build_mixture_logp(residual, scale, normal_logp=normal_logp).sum())
    return model


def time_bambi(formula, data, chains, is_warm=False, family="t"):
    """Time Bambi with nutpie. Unless `is_warm`, a short run first warms the compilation caches."""
    import bambi

    def run_bambi(**options):
        model = bambi.Model(formula, data, family=family)
        return model.fit(
            inference_method="nutpie",
            chains=chains,
            cores=2,
            random_seed=1,
            progressbar=False,
            quiet=True,
            **options,
        )

    if not is_warm:
        run_bambi(draws=2, tune=2)
    start_time = time.perf_counter()
    posterior = run_bambi(draws=1000, tune=400).posterior
    seconds = time.perf_counter() - start_time
    auxiliary_names = ("sigma", "nu", "alpha")
    terms = [
        values
        for name, values in posterior.data_vars.items()
        if name not in auxiliary_names and "|" not in name
    ]
    coefficients = np.concatenate([np.atleast_3d(values) for values in terms], axis=2)
    return TimedRun(_flatten_chains(coefficients), compute_min_ess(posterior), seconds)


def time_jags(X, y):
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "table.csv"), np.column_stack([X, y]), delimiter=",")
        Path(directory, "fit.R").write_text(JAGS_SCRIPT)
        result = json.loads(
            subprocess.check_output(["Rscript", "fit.R", "table.csv"], cwd=directory)
        )
    draws = np.array(result["chains"])
    ess = compute_min_ess(xr.Dataset({"all": (("chain", "draw", "parameter"), draws)}))
    return TimedRun(_flatten_chains(draws[..., : X.shape[1]]), float(ess), result["seconds"][0])


def time_classic_emcee(data):
    """Time emcee on the classic line fit with one nuisance weight per row (22 parameters).

    The run has 50 walkers and 15,000 steps, of which 10,000 are burn-in.
    """
    x, y, e = data[["x", "y", "e"]].to_numpy().T

    def compute_log_posterior(theta):
        g = theta[2:]
        if g.min() <= 0 or g.max() >= 1:
            return -np.inf
        r = y - theta[0] - theta[1] * x
        return np.log(
            g / e * np.exp(-0.5 * (r / e) ** 2) + (1 - g) / 50 * np.exp(-0.5 * (r / 50) ** 2)
        ).sum()

    rng = np.random.default_rng(0)
    start = np.hstack([rng.normal([35, 0.4], [1, 0.05], (50, 2)), rng.uniform(0.3, 0.7, (50, 20))])
    start_time = time.perf_counter()
    sampler = emcee.EnsembleSampler(50, 22, compute_log_posterior)
    sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(0).get_state()), 15_000)
    seconds = time.perf_counter() - start_time
    draws = sampler.get_chain(discard=10_000).swapaxes(0, 1)
    # Use emcee's ESS estimate, which is more favourable to this run than ArviZ's.
    ess = draws[..., 0].size / sampler.get_autocorr_time(discard=10_000, tol=0)[:2].max()
    return TimedRun(_flatten_chains(draws[..., :2]), ess, seconds)
