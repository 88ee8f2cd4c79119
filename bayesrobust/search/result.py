"""The result of a search, which is the input of the spec builder for every family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bayesrobust.model.contamination import Contamination
from bayesrobust.model.contamination.candidate_models import ModelIndicator
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.scale_trend import NormalScore
from bayesrobust.numerics.arrays import Array
from bayesrobust.search.initial.effects import LinearizedMixedModel
from bayesrobust.search.initial.fits import InitialFits
from bayesrobust.search.true_x.conditional import TrueX


@dataclass(frozen=True)
class Start:
    """A starting point: a fit of the mean, and the parameter values that it does not determine."""

    fit: InitialFit
    values: dict[str, Any]


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search. Under a link, fits and scales are those of the predictor ``eta``.

    Attributes
    ----------
    likelihood : Likelihood
        With its data-dependent settings resolved.
    initial_fits : InitialFits
    starts : sequence of Start
        One for each candidate model. The first is the best, and centres the default priors.
    contamination, model_indicator
        The fitted outlier components, and the parameter that selects among their candidates.
    is_trusted : bool array of shape (n,)
    inlier_probability : array of shape (n,)
        Under the best candidate.
    gross_error_rows, leverage_rows : arrays
        As in `SearchSummary`.
    response_scale : float
        The spread of the response, which scales the coefficients' default priors.
    linearize_effects : callable
        Linearizes a model with groups or smooths about the centre of the given mean.
    coefficient_prior_sds : array, optional
        Replaces the prior sds that follow from ``response_scale``.
    trend_scores : sequence of NormalScore
        The predictors of the log scale.
    true_x : TrueX, optional
    """

    likelihood: Likelihood
    initial_fits: InitialFits
    starts: Sequence[Start]
    contamination: Sequence[Contamination]
    model_indicator: ModelIndicator | None
    is_trusted: Array
    inlier_probability: Array
    gross_error_rows: Array
    leverage_rows: Array
    response_scale: float
    linearize_effects: Callable[[Mean], LinearizedMixedModel]
    coefficient_prior_sds: Array | None = None
    trend_scores: Sequence[NormalScore] = ()
    true_x: TrueX | None = None
