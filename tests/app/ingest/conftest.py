import pytest

from tests.app.alerts.factories import store_zeek_model


@pytest.fixture
def zeek_model(database):
    return store_zeek_model(database)
