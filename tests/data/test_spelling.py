import pytest

import bayesrobust as br


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x + (1 | g)"])
def test_levels_that_differ_in_case_give_caution(line_data, formula):
    data = line_data.assign(g=["North", "north", "South"] * 10)
    cautions = br.fit(formula, data, "gaussian", seed=1).diagnostics.cautions
    assert any("'North' and 'north'" in caution for caution in cautions)


def test_case_variants_merged_by_formula_are_not_reported(line_data):
    data = line_data.assign(g=["North", "north", "South"] * 10)
    assert any("'North' and 'north'" in note for note in br.estimate("y ~ g", data, "ols").notes)
    assert not any(
        "letter case" in note for note in br.estimate("y ~ g.str.lower()", data, "ols").notes
    )
