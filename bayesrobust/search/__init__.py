"""The search for outliers, which precedes the construction of a spec. Its stages are, in order:

1. ``true_x``: the distribution of the true predictors, if they have error bars.
2. ``initial``: high-breakdown fits of the mean, and the high-leverage regions of the predictors.
3. ``candidates`` (driven by ``additive``) or ``glm``: candidate models of the outliers, by EM on
   the linearized mean. Both return a ``result.SearchResult``.
4. ``tails``: the bounds that keep long tails and point masses from being flagged.
"""
