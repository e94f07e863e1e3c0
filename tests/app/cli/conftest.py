import pytest

from picket.app.cli.main import app
from picket.training.core.errors import PicketError


@pytest.fixture
def get_cli_error(database_url):
    """A function that runs a `picket` command and returns the `PicketError` that it raises."""

    def run_failing_command(*arguments):
        with pytest.raises(PicketError) as error_info:
            app(list(map(str, arguments)), prog_name="picket")
        return error_info.value

    return run_failing_command
