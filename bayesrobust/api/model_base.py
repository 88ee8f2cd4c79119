"""The part of `Model` that `Fit` depends on: everything that needs no sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.defaults.resolve import resolve_model
from bayesrobust.errors import InputError, require_count
from bayesrobust.inference.modes import find_modes, parse_starts
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.trace import resolve_seed
from bayesrobust.model.likelihoods import Gaussian, Likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms import Term
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.present.content import build_model_overview
from bayesrobust.render.text import render_overview_text

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr


class ModelBase:
    """The base class of `Model`: its construction, log density and equivalent in PyMC."""

    posterior: Posterior
    settings: Settings
    search: SearchSummary

    def _resolve_defaults(
        self, design: Design, settings: Settings, coefficient_starts: Sequence[Array] = ()
    ) -> None:
        with limit_blas_threads():
            resolved = resolve_model(design, settings, coefficient_starts)
        self.posterior, self.search = resolved.posterior, resolved.search
        self._modes = resolved.modes
        self.settings, self._is_spec_fixed = settings, False

    @classmethod
    def from_design(
        cls, design: Design, settings: Settings, coefficient_starts: Sequence[Array] = ()
    ) -> Self:
        """Build a model from an existing design; ``coefficient_starts`` adds starting points."""
        model = cls.__new__(cls)
        model._resolve_defaults(design, settings, coefficient_starts)
        return model

    @classmethod
    def from_spec(cls, posterior: Posterior, settings: Settings, search: SearchSummary) -> Self:
        """Build a model from a fully resolved specification, without a model search."""
        model = cls.__new__(cls)
        model.posterior, model.settings, model.search = posterior, settings, search
        model._modes, model._is_spec_fixed = [], True
        return model

    def with_term(self, term: Term) -> Self:
        """Return a copy with ``term`` added. Its parameters start at zero or near a bound."""
        spec, search = self.search.add_term(self.spec, term)
        return self.from_spec(Posterior(self.posterior.design, spec), self.settings, search)

    def _with_starts(self, start: Any) -> Self:
        """Return a model whose candidate-model search and mode search also use ``start``."""
        if not (user_starts := parse_starts(self.posterior, self.search.starts[0], start)):
            return self
        model = self
        if not self._is_spec_fixed:
            coefficient_starts = [values["beta"] for values in user_starts]
            model = self.from_design(self.posterior.design, self.settings, coefficient_starts)
        layout = model.spec.layout
        defaults = layout.split_values(layout.to_constrained(model.search.starts[:1])[0])
        # The repeated search can change the layout, so drop values that do not match it.
        overrides = [
            {
                name: value
                for name, value in values.items()
                if name in defaults and np.size(value) == defaults[name].size
            }
            for values in user_starts
        ]
        points = [layout.compute_start_point(defaults | values) for values in overrides]
        search = replace(model.search, starts=np.vstack([model.search.starts, *points]))
        return self.from_spec(model.posterior, self.settings, search)

    def build_classical_model(self) -> Self:
        """Build the non-robust counterpart of this model, with the priors that apply to it."""
        names = {name for p in self.spec.primary_parameters for name in p.describe_priors()}
        likelihood: Likelihood = Gaussian()
        if isinstance(requested := self.settings.likelihood, GlmLikelihood):
            likelihood = replace(requested, is_plain=True)
            names |= requested.family.get_field_values().keys()
        priors = tuple((name, prior) for name, prior in self.settings.priors if name in names)
        settings = replace(self.settings, likelihood=likelihood, priors=priors)
        return self._resolve_again(self.posterior.design, settings)

    def resolve_for_design(self, design: Design) -> tuple[Posterior, Sequence[Mode]]:
        """Repeat every data-dependent choice on ``design``; return the posterior and its modes."""
        model = self._resolve_again(design, self.settings)
        return model.posterior, model.find_posterior_modes()

    def _resolve_again(self, design: Design, settings: Settings) -> Self:
        """Build a model as `from_design` does, and restore the terms that `with_term` added."""
        model = self.from_design(design, settings)
        term_types = set(map(type, model.spec.terms))
        for term in self.spec.terms:
            if term.is_primary and type(term) not in term_types:
                model = model.with_term(term)
        return model

    def find_posterior_modes(self) -> Sequence[Mode]:
        """Return the modes that resolving the defaults found, or else search for them."""
        return self._modes or find_modes(self.posterior, self.search.starts)

    @property
    def spec(self) -> Spec:
        """The model specification, with every default resolved."""
        return self.posterior.spec

    @property
    def likelihood(self) -> Likelihood:
        return self.spec.likelihood

    @property
    def parameter_names(self) -> list[str]:
        """The names of the coefficients, followed by those of the other parameters."""
        return self.spec.get_labels(self.posterior.design)

    @property
    def priors(self) -> dict[str, str]:
        """A description of each prior in the units of the data, by its key in ``priors=``."""
        return self.spec.priors

    def log_posterior(self, theta: Any) -> Any:
        """Evaluate the unnormalized log posterior: the log prior plus the log likelihood.

        Parameters
        ----------
        theta : array of shape (ndim,) or (..., ndim), or dict
            Parameter values in the units of the data, in the order of `parameter_names` or by name.

        Returns
        -------
        float or ndarray of shape (...)
            The log density; ``-inf`` outside the support of the priors.
        """
        names = self.parameter_names
        if isinstance(theta, Mapping) and set(theta) == set(names):
            theta = np.stack(np.broadcast_arrays(*(theta[name] for name in names)), axis=-1)
        if np.shape(theta)[-1:] != (len(names),):
            raise InputError(
                f"theta must hold a value for each of {', '.join(names)}; got {theta!r}."
            )
        points = np.asarray(theta, dtype=float)
        density = self.posterior.constrained_log_density(points.reshape(-1, len(names)))
        return float(density[0]) if points.ndim == 1 else density.reshape(points.shape[:-1])

    def to_pymc(self, new: Any = None) -> pm.Model:
        """Build the equivalent PyMC model, for sampling, simulation or extension.

        Plain ``pm.sample`` reproduces the summary. Where the reported parameters are not the noise
        model's, as by default, they are deterministic functions of free variables such as
        "noise::beta", and building the model takes as long as a fit.

        Parameters
        ----------
        new : table, optional
            Rows for the observed variable, for predictions by ``pm.sample_posterior_predictive``.
            They need the same columns as for ``Fit.predict(new, kind="inlier")``. The default is
            the fitted rows.

        Returns
        -------
        pymc.Model

        Warns
        -----
        ConvergenceWarning
            If the posterior has modes between which NUTS cannot cross.

        Examples
        --------
        >>> import bayesrobust as br
        >>> model = br.Model("y ~ x", br.datasets.load("line60"), "gaussian").to_pymc()
        >>> [variable.name for variable in model.free_RVs + model.observed_RVs]
        ['beta', 'sigma', 'y']
        """
        from bayesrobust.api.pymc_export import build_reported_model

        return build_reported_model(self.posterior, self.search.starts, new)

    def to_latex(self) -> str:
        """Write the model's equations, priors and constants in LaTeX.

        Per-row constants are named as in ``fit.idata.constant_data``.

        Returns
        -------
        str
            Paragraphs and ``align*`` environments, for a document that uses amsmath. In a notebook,
            pass it to ``IPython.display.Markdown``.

        Examples
        --------
        >>> import bayesrobust as br
        >>> model = br.Model("y ~ x", br.datasets.load("line60"), "student_t")
        >>> "StudentT" in model.to_latex()
        True
        """
        from bayesrobust.present.equations import build_notation, output

        return output.format_latex(build_notation(self.posterior))

    def sample_prior_predictive(
        self, draws: int = 500, kind: str = "inlier", seed: int | None = None
    ) -> xr.DataTree:
        """Draw parameters from their priors, and responses at the fitted rows given them.

        Parameters
        ----------
        draws : int, default 500
            The number of draws.
        kind : {"inlier", "any"}, default "inlier"
            Whether each response is that of an inlier, or of a row that may be an outlier.
        seed : int, optional
            The random seed.

        Returns
        -------
        xarray.DataTree
            With the groups prior, prior_predictive, observed_data and constant_data.

        Examples
        --------
        >>> import bayesrobust as br
        >>> model = br.Model("y ~ x", br.datasets.load("line60"))
        >>> model.sample_prior_predictive(20, seed=1)["prior_predictive"]["y"].shape
        (1, 20, 60)
        """
        from bayesrobust.backends.pymc_model import draw_from_priors
        from bayesrobust.results.predictive_data import build_prior_datatree

        require_count("draws", draws)
        self.likelihood.inlier_family.require_unconstrained_eta()
        seed = resolve_seed(seed)
        prior_draws = draw_from_priors(self.posterior.design, self.spec, draws, seed)
        return build_prior_datatree(self.posterior, prior_draws, kind, seed)

    def __repr__(self) -> str:
        return render_overview_text(build_model_overview(self.posterior, self.settings))

    def _repr_html_(self) -> str:
        from bayesrobust.render.html import render_overview_html

        return render_overview_html(build_model_overview(self.posterior, self.settings))
