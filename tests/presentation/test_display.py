import os
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest

import bayesrobust as br
from bayesrobust.present.methods import build_methods_paragraph
from bayesrobust.render.tables import format_rounded
from tests.cases import mark_unconverged

SECTIONS = ["verdict", "coefficients", "outliers", "plots", "comparison", "priors", "diagnostics"]


@pytest.fixture(scope="module")
def report(markup_fit, tmp_path_factory):
    return markup_fit.report(tmp_path_factory.mktemp("report") / "fit.html")


def test_repr_lists_diagnostics_then_coefficients_then_outliers(stars):
    text = repr(stars)
    assert text.startswith(stars.diagnostics.headline)
    coefficients, outliers = text.split("Coefficients")[1].split("Likely outliers: 4 of 47")
    assert re.findall(r"^  (\w+)  ", coefficients, re.M) == ["Intercept", "log_te", "sigma"]
    assert re.findall(r"^  (\d+) ", outliers, re.M) == ["10", "19", "29", "33"]


def test_nonconvergence_appears_in_headline_and_methods(stars):
    unconverged_fit = mark_unconverged(stars, stars.trace.r_hat + 0.2)
    assert repr(unconverged_fit).startswith("NOT CONVERGED")
    assert 'class="br-verdict br-bad"' in unconverged_fit._repr_html_()
    assert "did NOT converge" in build_methods_paragraph(unconverged_fit)


def test_diagnostics_mark_cautions_as_the_fit_does(stars):
    diagnostics = replace(stars.diagnostics, cautions=("A <caution>.",), notes=("A note.",))
    assert repr(diagnostics).splitlines()[1:] == ["! A <caution>.", "- A note."]
    assert "<strong>Caution.</strong> A &lt;caution&gt;." in diagnostics._repr_html_()


def test_model_repr_lists_every_prior(stars):
    for text in (repr(stars.model), stars.model._repr_html_()):
        assert all(name in text and prior in text for name, prior in stars.model.priors.items())


def test_competing_modes_are_listed(bimodal_fit):
    assert "Posterior modes" in repr(bimodal_fit)
    assert "2 modes" in build_methods_paragraph(bimodal_fit)


def test_long_tables_are_truncated_but_keep_sigma():
    rng = np.random.default_rng(0)
    level = np.arange(800) % 40
    y = level + rng.normal(size=800) + 30 * (rng.random(800) < 0.05)
    text = repr(br.fit("y ~ C(level)", {"y": y, "level": level}, seed=1))
    assert "10 more coefficients" in text and "\n  sigma " in text
    assert "The 10 most probable are shown" in text
    assert len(text.splitlines()) < 65


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [(1.23456, 0.012, "1.235"), (1234.5, 250, "1234"), (2.5e-12, 1e-13, "2.50e-12"), (3, 0, "3")],
)
def test_numbers_are_rounded_to_their_uncertainty(value, error, expected):
    assert format_rounded([value], error) == [expected]


def test_markup_in_names_is_escaped(markup_fit, report):
    pages = [markup_fit._repr_html_(), markup_fit.model._repr_html_(), report.read_text("utf-8")]
    for page in [*pages, markup_fit.compare("ols")._repr_html_()]:
        assert "&lt;i&gt;" in page
        assert not re.search("<[iubs]>", page)
    assert r"<s>$5_$\n" in repr(markup_fit)


def test_report_is_complete_and_self_contained(report):
    page = report.read_text("utf-8")
    assert re.findall(r'<section id="(\w+)"', page) == [
        *SECTIONS,
        "equations",
        "methods",
        "references",
    ]
    assert set(re.findall(r'(?:src|href)="([^,]*),', page)) == {"data:image/png;base64"}
    assert os.listdir(report.parent) == ["fit.html"]


@pytest.mark.slow
def test_report_renders_in_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("neither chromium nor google-chrome is on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}", report.as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert re.findall(r'<section id="(\w+)"', page) == [
        *SECTIONS,
        "equations",
        "methods",
        "references",
    ]
    assert page.count("<img") == 8 and "&lt;s&gt;$5_$" in page
    assert not re.search("<[iubs]>", page)


def test_curve_report_compares_curve_estimators(curve_fit, tmp_path):
    page = curve_fit.report(tmp_path / "curve.html").read_text("utf-8")
    assert "least_squares" in page
    assert "where f is the curve power" in page
    assert plt.get_fignums() == []


def test_failed_report_preserves_existing_file(stars, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "fit.html"
    path.write_text("old")
    monkeypatch.setattr("bayesrobust.present.report.render_report", lambda fit: "new")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(br.InputError, match="No space left"):
        stars.report(path)
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["fit.html"]


@pytest.mark.parametrize(
    ("options", "expected", "unexpected"),
    [
        ({}, "the outlier fraction was estimated", "error bars"),
        ({"likelihood": br.StudentT(nu=4)}, "with 4 degrees of freedom", "outlier indicators"),
        (
            {"likelihood": "gaussian", "priors": "flat"},
            "flat priors for the coefficients",
            "inlier",
        ),
        ({"yerr": "e", "xerr": {"x": 0.1}}, "errors in x were included", "correlated"),
        ({"group": "g", "sigma": "~ x"}, "pooled over 3 levels of g", "slopes"),
        ({"autocorrelation": "day"}, "in the order of day", "group"),
        ({"censored": [-1] + [0] * 59}, "1 upper limit as censored", "lower"),
        ({"priors": {"x": (0.5, 1)}}, "x ~ Normal(mu=0.5, sigma=1)", "flat"),
    ],
)
def test_methods_paragraph_reflects_options(linear_table, options, expected, unexpected):
    paragraph = build_methods_paragraph(br.fit("y ~ x", linear_table, seed=1, **options))
    assert expected in paragraph and unexpected not in paragraph


def test_methods_paragraph_states_the_zero_formula():
    data = {"y": [0, 3, 1, 0, 4, 2, 0, 5] * 4, "x": range(32)}
    fit = br.fit("y ~ 1", data, "plain", family="hurdle_poisson", zero="~ x", seed=1)
    assert "point mass at zero were linear in x." in build_methods_paragraph(fit)


def test_report_accepts_events_under_an_additive_likelihood(linear_table, tmp_path):
    fit = br.fit("y ~ x", linear_table, "student_t", event=np.arange(60) % 5 > 0, seed=1)
    assert "Kaplan-Meier" not in fit.report(tmp_path / "fit.html").read_text()
