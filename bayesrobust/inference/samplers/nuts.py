"""NUTS on the PyMC model through nutpie, whitened at a mode. Importing this imports PyMC."""

import threading
from concurrent.futures import Future
from typing import Any

import numpy as np
import nutpie

from bayesrobust.backends.posterior import Posterior
from bayesrobust.backends.pymc_model import build_whitened_model
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.samplers.draws import TARGET_ACCEPTANCE, Draws, SamplerContext
from bayesrobust.numerics.threads import get_thread_count

_TUNING_STEPS = 200  # times length_multiplier
_MAX_TREE_DEPTH = 7  # a whitened target needs about 3; this bounds the cost of a failing run
_POLL_SECONDS = 0.1
_compiler_lock = threading.Lock()  # PyTensor's compiler keeps global state


def compile_model(posterior: Posterior, mode: Mode) -> Any:
    """Compile the model once for all modes; each mode's centre and scale matrix are set as data."""
    compiled: Future[Any] = Future()

    def run_compiler() -> None:
        try:
            with _compiler_lock:
                model = build_whitened_model(
                    posterior.design, posterior.spec, mode.theta, mode.metric.to_dense().factor
                )
                compiled.set_result(nutpie.compile_pymc_model(model, freeze_model=False))
        except BaseException as error:
            compiled.set_exception(error)

    # Numba's compiler can swallow a Ctrl-C, so this thread only waits, and stays interruptible.
    (thread := threading.Thread(target=run_compiler, daemon=True)).start()
    while thread.is_alive():
        thread.join(_POLL_SECONDS)  # with no timeout, a signal just before the call would be lost
    return compiled.result()


class NutsSampler:
    name = "nuts"
    max_length_multiplier = 4

    def __init__(self, context: SamplerContext, compiled: Any, mode: Mode) -> None:
        self._context, self._mode = context, mode
        self._compiled = compiled.with_data(
            centre=mode.theta, scale_matrix=np.ascontiguousarray(mode.metric.to_dense().factor)
        )

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        context, reported_count = self._context, 0
        context.progress.start_stage(
            "NUTS", context.chain_count * (_TUNING_STEPS + count) * length_multiplier
        )

        def update_progress(chains: Any) -> None:
            nonlocal reported_count
            finished_count = sum(chain.finished_draws for chain in chains)
            context.progress.add_steps(finished_count - reported_count)
            reported_count = finished_count

        background_sampler = nutpie.sample(
            self._compiled,
            draws=count * length_multiplier,
            tune=_TUNING_STEPS * length_multiplier,
            chains=context.chain_count,
            cores=get_thread_count(),
            seed=int(context.rng.integers(2**32)),
            target_accept=1 - (1 - TARGET_ACCEPTANCE) / length_multiplier,
            maxdepth=_MAX_TREE_DEPTH,
            save_warmup=False,
            progress_bar=False,
            progress_callback=update_progress,
            blocking=False,  # a blocking call would swallow Ctrl-C and return part of a run
        )
        try:
            trace = background_sampler.wait()
        except KeyboardInterrupt:
            background_sampler.cancel()
            raise
        theta = self._mode.theta + self._mode.metric.unwhiten(
            trace.posterior["z"].to_numpy()[:, ::length_multiplier]
        )
        statistics = trace.sample_stats
        shape = context.chain_count, count, length_multiplier
        diverging = statistics["diverging"].to_numpy().reshape(shape).any(axis=2)
        log_density, energy = (
            statistics[name].to_numpy()[:, ::length_multiplier] for name in ("logp", "energy")
        )
        return Draws(theta, log_density, diverging, energy + log_density)
