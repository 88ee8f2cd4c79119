"""The sources that the report cites."""

# Each source, by the citation that the methods paragraph and the equations use.
_REFERENCES = {
    "Andral et al. 2024": (
        "Andral, C., Douc, R., Marival, H. and Robert, C. P. (2024). The importance Markov chain. "
        "Stochastic Processes and their Applications 171."
    ),
    "Bell and McCaffrey 2002": (
        "Bell, R. M. and McCaffrey, D. F. (2002). Bias reduction in standard errors for linear "
        "regression with multi-stage samples. Survey Methodology 28."
    ),
    "Chaloner and Brant 1988": (
        "Chaloner, K. and Brant, R. (1988). A Bayesian approach to outlier detection and residual "
        "analysis. Biometrika 75."
    ),
    "Foreman-Mackey et al. 2013": (
        "Foreman-Mackey, D., Hogg, D. W., Lang, D. and Goodman, J. (2013). emcee: the MCMC hammer. "
        "Publications of the Astronomical Society of the Pacific 125."
    ),
    "Hoffman and Gelman 2014": (
        "Hoffman, M. D. and Gelman, A. (2014). The No-U-Turn sampler: adaptively setting path "
        "lengths in Hamiltonian Monte Carlo. Journal of Machine Learning Research 15."
    ),
    "Hogg, Bovy and Lang 2010": (
        "Hogg, D. W., Bovy, J. and Lang, D. (2010). Data analysis recipes: fitting a model to "
        "data. arXiv:1008.4686."
    ),
    "Huggins and Miller 2023": (
        "Huggins, J. H. and Miller, J. W. (2023). Reproducible model selection using bagged "
        "posteriors. Bayesian Analysis 18."
    ),
    "Jones and Pewsey 2009": (
        "Jones, M. C. and Pewsey, A. (2009). Sinh-arcsinh distributions. Biometrika 96."
    ),
    "Kelly 2007": (
        "Kelly, B. C. (2007). Some aspects of measurement error in linear regression of "
        "astronomical data. The Astrophysical Journal 665."
    ),
    "Masreliez 1975": (
        "Masreliez, C. J. (1975). Approximate non-Gaussian filtering with linear state and "
        "observation relations. IEEE Transactions on Automatic Control 20."
    ),
    "Müller 2013": (
        "Müller, U. K. (2013). Risk of Bayesian inference in misspecified models, and the sandwich "
        "covariance matrix. Econometrica 81."
    ),
    "Plummer 2015": (
        "Plummer, M. (2015). Cuts in Bayesian graphical models. Statistics and Computing 25."
    ),
    "Vehtari et al. 2021": (
        "Vehtari, A., Gelman, A., Simpson, D., Carpenter, B. and Bürkner, P.-C. (2021). "
        "Rank-normalization, folding, and localization: an improved R-hat for assessing "
        "convergence of MCMC. Bayesian Analysis 16."
    ),
}


def list_references(text: str) -> list[str]:
    """List the sources that ``text`` cites, in alphabetical order."""
    return [reference for citation, reference in _REFERENCES.items() if citation in text]
