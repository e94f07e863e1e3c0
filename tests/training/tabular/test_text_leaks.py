import pytest

from picket.training.tabular.schema_inference import detect_name_leak, detect_text_leak


@pytest.mark.parametrize("name", ["src_oui", "dst_oui", "Source MAC OUI"])
def test_oui_column_name_is_an_address(name):
    assert detect_name_leak(name) == "an address"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["00:50:56", "08:00:27", "00:1b:21"], "an address"),
        (["00:50:56", "08:00:27"], "a timestamp"),
    ],
)
def test_mac_prefixes_are_distinguished_from_times(cells, expected):
    assert detect_text_leak(cells) == expected
