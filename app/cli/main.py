"""The `picket` entry point, which assembles the commands and reports errors.

The command modules import large libraries lazily, so that `picket --help` loads none of them.
"""

import atexit
import gc
import signal
import sys
from typing import Annotated
lazy import importlib.metadata

import typer

from picket.app.cli import (
    admin,
    alerts,
    analyze,
    classify,
    daemons,
    evaluate,
    hosts,
    jobs,
    models,
    rank,
    sensors,
    sinks,
    train,
    transfer,
    users,
)
from picket.app.cli.output import print_diagnostic, print_result
from picket.app.errors import ApiError
from picket.training.core.errors import PicketError

GC_THRESHOLD_ALLOCATIONS = 50_000

FLAG_BY_PARAMETER = {
    "categories": "--category",
    "exclude_clusters": "--exclude-cluster",
    "ignore_labels": "--ignore-label",
    "keep_clusters": "--keep-cluster",
}
"""The flags that are not spelled like the library parameter that they set."""

RETRAINING_HINT = "train a model on this input with `picket train connections FILE --model NAME`"
HINT_BY_ERROR_CODE = {
    "missing_features": RETRAINING_HINT,
    "source_mismatch": RETRAINING_HINT,
    "missing_window_features": f"pass the raw log to `picket classify`, or {RETRAINING_HINT}",
    "no_sensor_data": "a table of features needs a model; see `picket classify`",
    "dataset_missing": "download it with `picket datasets fetch`, or set --data",
}
SERVER_HINT_CODES = {"missing_features", "missing_window_features"}
"""The errors whose message already contains a hint when it comes from a server."""

app = typer.Typer(
    help="Intrusion detection for connection records and command histories.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables could expose an API key or a command line.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(analyze.commands)
app.add_typer(daemons.commands)
app.add_typer(transfer.commands)
app.add_typer(classify.commands)
app.add_typer(rank.commands)
app.add_typer(train.commands, name="train")
app.add_typer(evaluate.commands, name="evaluate")
app.add_typer(models.commands, name="models")
app.add_typer(users.commands, name="users")
app.add_typer(alerts.commands, name="alerts")
app.add_typer(hosts.commands, name="hosts")
app.add_typer(sensors.commands, name="sensors")
app.add_typer(sinks.commands, name="sinks")
app.add_typer(jobs.dataset_commands, name="datasets")
app.add_typer(jobs.job_commands, name="jobs")
app.add_typer(admin.key_commands, name="keys")
app.add_typer(admin.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"picket {importlib.metadata.version('picket-ids')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print Picket's version."
        ),
    ] = False,
) -> None:
    pass


def get_error_hint(error: PicketError) -> str | None:
    """Return the command or flag that resolves `error`, if there is one."""
    if isinstance(error, ApiError) and error.code in SERVER_HINT_CODES:
        return None
    if hint := HINT_BY_ERROR_CODE.get(error.code):
        return hint
    if parameter := error.details.get("option"):
        flag = FLAG_BY_PARAMETER.get(parameter, f"--{parameter.replace('_', '-')}")
        return f"see the {flag} option"
    return None


def _handle_interrupt(*_: object) -> None:
    """Raise `KeyboardInterrupt` once. A second Ctrl-C ends the process, with no traceback."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints a message and exits with 1."""
    # Picket creates few reference cycles, and collections during imports and at exit would take
    # a large fraction of a short command's run time.
    gc.set_threshold(GC_THRESHOLD_ALLOCATIONS)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        app(prog_name="picket")
    except (PicketError, OSError) as error:
        print_diagnostic(f"error: {error}")
        if isinstance(error, PicketError) and (hint := get_error_hint(error)):
            print_diagnostic(f"hint: {hint}")
        sys.exit(1)
