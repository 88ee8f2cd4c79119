"""The report and `to_latex` state enough to rebuild the model."""

import re
from xml.etree import ElementTree

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import stats

import bayesrobust as br
from bayesrobust.present.equations import build_notation, output
from tests.cases import draw_points_near_mode
from tests.model.test_conformance import CASES, INTERPRETED_MODE, build_model

SIGMA = "\N{GREEK SMALL LETTER SIGMA}"


def read_equations_section(html):
    """Return the text of each equation, and the values of each constant by its symbol."""
    section = ElementTree.fromstring(
        re.search(r'(?s)<section id="equations">.*?</section>', html)[0]
    )
    equations = [
        "".join(element.itertext()).replace("\N{TILDE OPERATOR}", "~")
        for element in section.iterfind("div")
    ]
    constants = {
        "".join(symbol.itertext()): np.array(values.text.split(","), float)
        for symbol, values in zip(section.iter("dt"), section.iter("dd"), strict=True)
    }
    return equations, constants


def add_stated_prior(name, equations):
    """Add to the current model the prior that an equation gives for `name`."""
    (text,) = (e for e in equations if re.match(rf"(.*=)?{re.escape(name)}~", e))
    family, arguments = re.fullmatch(
        r".*~(\w+)\((.*)\)", text.replace("\N{MINUS SIGN}", "-")
    ).groups()
    pairs = (
        item.replace("\N{MULTIPLICATION SIGN}10", "e").split("=") for item in arguments.split(",")
    )
    values = {key: float(value) for key, value in pairs}
    bounds = {key: values.pop(key) for key in ("lower", "upper") if key in values}
    if bounds:
        return pm.Truncated(name, getattr(pm, family).dist(**values), **bounds)
    return getattr(pm, family)(name, **values)


def build_stated_model(equations, constants, data, y, k):
    """Write the stars' default model, given candidate `k`, as its report states it."""
    names = "X scores background_mean background_scale clusters_weight clusters_centre"
    X, S, m, s, omega, centre = (data[f"data::{name}"].to_numpy() for name in names.split())
    with pm.Model() as model:
        G = np.array([constants[f"G{j},·"] for j in range(2)])
        beta = pm.MvNormal("beta", constants["β^"], G @ G.T)
        sigma, gamma, skew, tail, share = (
            add_stated_prior(name, equations)
            for name in (SIGMA, "scatter_trend[log_te]", "skew", "tail", "outlier_share")
        )
        pm.Normal("account_coordinate", 20 * k, 1)
        pm.Potential("k", pt.as_tensor(np.log(constants["P"][k])))
        F = constants["F"][k]
        scale = sigma * pt.exp(F * gamma * S[0])

        nodes = np.linspace(-9, 9, 2001)
        weights = stats.norm.pdf(nodes) / stats.norm.pdf(nodes).sum()
        T = pt.sinh((1 + F * tail) * np.arcsinh(nodes) + F * skew)
        mean, sd = T @ weights, pt.sqrt(T**2 @ weights - (T @ weights) ** 2)
        T = mean + sd * (y - beta @ X) / scale
        w = (pt.arcsinh(T) - F * skew) / (1 + F * tail)
        jacobian = pt.cosh(w) / ((1 + F * tail) * pt.sqrt(1 + T**2)) * sd / scale
        density = pt.exp(pm.logp(pm.Normal.dist(), pt.sinh(w))) * jacobian

        z, t = (y - m[k]) / s[k], constants[f"t({k})"]
        f = constants["A"][k] * stats.cauchy.pdf(z, 0, constants["C"][k]) + sum(
            a * stats.triang.pdf(z, (t[j + 1] - t[j]) / (t[j + 2] - t[j]), t[j], t[j + 2] - t[j])
            for j, a in enumerate(constants[f"a({k})"])
        )
        density = (1 - share) * density + share * f / s[k]
        nu = float(re.search(r"StudentT\(y;(\d+)", " ".join(equations))[1])
        for c, d in enumerate(constants[f"d({k})"]):
            cluster = stats.t.pdf(y, nu, centre[k, c], d)
            density = (1 - omega[k, c]) * density + omega[k, c] * cluster
        pm.Potential("y", pt.log(density).sum())
    return remove_value_transforms(model)


def test_stars_model_can_be_rebuilt_from_its_report(tmp_path):
    stars = br.datasets.load("stars")
    fit = br.fit("log_light ~ log_te", stars, seed=1)
    html = fit.report(tmp_path / "stars.html").read_text()
    assert "Sinh-arcsinh distributions" in html and "Cuts in Bayesian" in html
    equations, constants = read_equations_section(html)
    for point in fit.spec.layout.to_constrained(draw_points_near_mode(fit.model, 2)):
        values = {k: x.squeeze() for k, x in fit.spec.layout.split_values(point).items()}
        k, y = round(values["account"] / 20), stars["log_light"].to_numpy()
        model = build_stated_model(equations, constants, fit.idata["constant_data"], y, k)
        values |= {SIGMA: values["sigma"], "account_coordinate": values["account"]}
        stated = {v.name: values[v.name.partition("[")[0]] for v in model.value_vars}
        actual = model.compile_logp(mode=INTERPRETED_MODE)(stated)
        assert actual == pytest.approx(fit.model.log_posterior(point), abs=1e-3)


@pytest.mark.parametrize("case", CASES, ids=", ".join)
def test_equations_name_every_listed_parameter_and_only_existing_data(case):
    from bayesrobust.results.inference_data import build_constant_variables

    model = build_model(*case)
    notation = build_notation(model.posterior)
    text = " ".join(
        "".join(ElementTree.fromstring(equation).itertext())
        for paragraph in output.build_mathml_paragraphs(notation)
        for equation in paragraph.equations
    )
    for parameter in model.spec.layout.parameters[1:]:
        names = getattr(parameter, "terms", [parameter.name])
        assert (
            all(name in text.replace(SIGMA, "sigma") for name in names) or not parameter.is_listed
        )
    data_names = {name for name in notation.names.values() if name.startswith("data::")}
    assert data_names <= set(build_constant_variables(model.posterior))


def test_names_from_the_data_stay_text():
    name = r"<b>&amp;_%$\x{"
    data = br.datasets.load("line60").rename(columns={"x": name})
    model = br.Model(f"y ~ `{name}`", data, "gaussian")
    assert r"\&amp;\_\%\${\textbackslash}x\{" in model.to_latex()
    (equation, *_) = output.build_mathml_paragraphs(build_notation(model.posterior))[0].equations
    assert name in "".join(ElementTree.fromstring(equation).itertext())


@pytest.mark.parametrize("suffix", [".docx", ".tex", ".PDF"])
def test_report_refuses_the_suffix_of_another_format(suffix, tmp_path):
    fit = br.fit("y ~ x", br.datasets.load("line20"), "gaussian", seed=1)
    with pytest.raises(br.InputError, match="HTML page"):
        fit.report(tmp_path / f"report{suffix}")
    assert not list(tmp_path.iterdir())
