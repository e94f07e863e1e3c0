import pytest

from picket.training.datasets.command_histories import generate_histories
from picket.training.masquerade.enrolment import enrol_histories


@pytest.fixture(scope="session")
def histories():
    return generate_histories(seed=3, command_count=9000)


@pytest.fixture(scope="session")
def training_histories(histories):
    return {user: names[:5000] for user, names in histories.items()}


@pytest.fixture(scope="session")
def evaluation_blocks(histories):
    """Each user's 40 blocks that follow the training history."""
    return {
        user: [names[start : start + 100] for start in range(5000, 9000, 100)]
        for user, names in histories.items()
    }


@pytest.fixture(scope="session", params=["population", "single user"])
def alice_profile(request, training_histories):
    has_population = request.param == "population"
    return enrol_histories(
        training_histories if has_population else {"alice": training_histories["alice"]}
    )["alice"]
