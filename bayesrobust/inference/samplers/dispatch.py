"""Run the sampler that the user names, or select one for the posterior."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import InputError
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.samplers.draws import (
    MIN_ESS,
    SamplerContext,
    SamplerResult,
    run_until_converged,
)
from bayesrobust.inference.samplers.hamiltonian import HamiltonianSampler
from bayesrobust.inference.samplers.independence import IndependenceSampler
from bayesrobust.inference.samplers.level_jumps import build_level_jump_kernel
from bayesrobust.inference.samplers.multimodal import create_multimodal_sampler
from bayesrobust.inference.samplers.reparameterization import reparameterize_posterior
from bayesrobust.inference.samplers.sequential import SmcSampler
from bayesrobust.model.layout import MAX_PARAMETERS
from bayesrobust.numerics.convergence import compute_mean_ess
from bayesrobust.progress import Progress

SAMPLER_NAMES = ("auto", "pymc", "emcee")
_MAX_INDEPENDENCE_NDIM = 64  # maximum ndim for the independence sampler
_MAX_SMC_NDIM = 30  # maximum ndim for SMC; beyond it, gradients are worth their cost
_PRECISION_PROBE_COUNT = 4  # points per mode at which single precision is checked
_PRECISION_PROBE_SCALE = 0.5  # their standard deviation, relative to the posterior's


def sample_posterior(
    posterior: Posterior,
    modes: Sequence[Mode],
    rng: np.random.Generator,
    progress: Progress,
    sampler: str = "auto",
    draws: int = 1000,
    chains: int = 4,
    postprocess: Callable[[Posterior, SamplerResult], SamplerResult] | None = None,
) -> SamplerResult:
    """Sample until the draws converge, both before and after ``postprocess``.

    ``postprocess`` receives the posterior, in the precision used for sampling, and the result.
    """
    probes = [
        m.theta
        + m.metric.unwhiten(
            _PRECISION_PROBE_SCALE * rng.standard_normal((_PRECISION_PROBE_COUNT, len(m.theta)))
        )
        for m in modes
    ]
    posterior = posterior.select_precision(np.vstack(probes))
    bound_postprocess = postprocess and partial(postprocess, posterior)
    context = SamplerContext(
        posterior, chains, rng, progress, posterior.layout.to_constrained, None, bound_postprocess
    )
    run = _run_sampler(posterior, modes, sampler, draws, context)
    return bound_postprocess(run) if bound_postprocess and run.summary is None else run


def _run_sampler(
    posterior: Posterior, modes: Sequence[Mode], sampler: str, draws: int, context: SamplerContext
) -> SamplerResult:
    if sampler == "auto":
        return _run_auto_sampler(posterior, modes, draws, context)
    if posterior.ndim > MAX_PARAMETERS:
        raise InputError(
            f"sampler={sampler!r} takes at most {MAX_PARAMETERS:,} parameters, and this model has "
            f'{posterior.ndim:,}. Use sampler="auto".'
        )
    if sampler == "emcee":
        from bayesrobust.inference.samplers.ensemble import create_emcee_sampler

        return run_until_converged(context, create_emcee_sampler(context, modes), draws)
    from bayesrobust.inference.samplers.nuts import NutsSampler, compile_model

    create_sampler = partial(NutsSampler, context, compile_model(posterior, modes[0]))
    effect_count = int(posterior.layout.is_per_level.sum())
    return run_until_converged(
        context, create_multimodal_sampler(context, modes, create_sampler, effect_count), draws
    )


def _run_auto_sampler(
    posterior: Posterior, modes: Sequence[Mode], draws: int, context: SamplerContext
) -> SamplerResult:
    """Try the independence sampler where it applies, then fall back to SMC or HMC."""
    if posterior.ndim <= _MAX_SMC_NDIM and not posterior.design.has_random_effects:
        if reparameterized := reparameterize_posterior(posterior, modes, context.rng):
            target, modes = reparameterized
            context = replace(context, target=target, restore_draws=target.restore_draws)
        return _sample_without_gradients(modes, draws, context, not posterior.spec.mean.is_linear)
    jump_kernel = build_level_jump_kernel(posterior, context.rng)
    effect_count = int(posterior.layout.is_per_level.sum())
    if posterior.ndim <= _MAX_INDEPENDENCE_NDIM and not jump_kernel:
        independence = IndependenceSampler(context, modes, effect_count > 0)
        if run := _try_independence_sampler(independence, draws, context):
            return run
    create_sampler = partial(HamiltonianSampler, context, posterior, jump_kernel=jump_kernel)
    return run_until_converged(
        context, create_multimodal_sampler(context, modes, create_sampler, effect_count), draws
    )


def _sample_without_gradients(
    modes: Sequence[Mode], draws: int, context: SamplerContext, is_curve: bool
) -> SamplerResult:
    # Its pilot batches measure its efficiency, and fit the initial proposal for SMC.
    independence = IndependenceSampler(context, modes)
    # A curve's ridge can extend beyond the proposal, which convergence diagnostics cannot detect.
    run = None
    if not (is_curve and independence.has_heavy_tailed_weights):
        run = _try_independence_sampler(independence, draws, context)
    # Rank-based diagnostics also overlook one extreme point repeated often enough to move a mean.
    if run and (not is_curve or compute_mean_ess(run.constrained_draws).min() >= MIN_ESS):
        return run
    return run_until_converged(context, SmcSampler(context, independence.proposal), draws)


def _try_independence_sampler(
    independence: IndependenceSampler, draws: int, context: SamplerContext
) -> SamplerResult | None:
    """Run ``independence`` if it is efficient; return the result only if it converged."""
    run = run_until_converged(context, independence, draws) if independence.is_efficient else None
    return run if run and run.has_converged else None
