import pandas as pd
import pytest

from bayesrobust import InputError, datasets

SHAPES = {
    "line20": (20, 3),
    "line60": (60, 3),
    "line60_clean": (60, 3),
    "two_lines": (24, 3),
    "stars": (47, 2),
    "hbk": (75, 4),
    "telef": (24, 2),
    "wood": (20, 6),
    "stackloss": (21, 4),
}


@pytest.mark.parametrize("name", SHAPES)
def test_dataset_has_expected_shape_and_credit(name):
    frame = datasets.load(name)
    assert frame.shape == SHAPES[name]
    assert isinstance(frame.index, pd.RangeIndex)
    assert frame.attrs["credit"]


def test_stars_has_expected_first_row():
    assert datasets.load("stars").iloc[0].to_dict() == {"log_te": 4.37, "log_light": 5.23}


def test_unknown_name_error_lists_valid_names():
    with pytest.raises(InputError, match=r"'star'.*stars, hbk"):
        datasets.load("star")
