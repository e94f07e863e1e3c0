"""Command registration, option groups and error reporting."""

import socket

import pytest
from typer.main import get_command

from picket.app.cli.main import FLAG_BY_PARAMETER, app, get_error_hint
from picket.training.core.errors import InputError


def list_commands(command, path=()):
    """Yield the argument path and the command object of every leaf command."""
    if not hasattr(command, "commands"):
        yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, (*path, name))


COMMANDS = dict(list_commands(get_command(app)))


def test_every_command_prints_its_help(cli):
    for path, command in COMMANDS.items():
        assert command.help
        assert f"picket {' '.join(path)}" in cli(*path, "--help").stdout


def test_option_groups_expand_to_flags():
    parameters = COMMANDS["train", "connections"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}

    assert flags >= {"--url", "--key", "--drop", "--svdf-threshold", *FLAG_BY_PARAMETER.values()}


def test_server_options_are_read_from_the_environment(get_cli_error, monkeypatch):
    monkeypatch.setenv("PICKET_URL", "no-scheme")

    assert get_cli_error("models", "list").code == "invalid_url"


@pytest.mark.parametrize(
    ("parameter", "flag"), [("normal_class", "--normal-class"), ("categories", "--category")]
)
def test_hint_names_the_flag_for_a_library_parameter(parameter, flag):
    assert flag in get_error_hint(InputError("invalid", option=parameter))


def test_error_without_a_remedy_has_no_hint():
    assert get_error_hint(InputError("invalid")) is None


@pytest.mark.parametrize("command", ["demo", "serve"])
def test_port_in_use_is_reported_with_a_hint(cli, command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli(command, "--port", listener.getsockname()[1], code=1)

    assert "--port" in result.stderr
