"""The `picket sinks` commands."""

from datetime import UTC, datetime
lazy import logging

import typer

from picket.app.cli.options import CommandGroup
from picket.app.cli.output import print_result
from picket.training.core.errors import InputError
lazy from picket.app.core.settings import load_settings
lazy from picket.app.schemas.alerts import AlertRead
lazy from picket.app.sinks.configuration import load_sinks

commands = CommandGroup(help="Check the destinations of alerts.", no_args_is_help=True)


@commands.command("test")
def send_test_alert() -> None:
    """Send a test alert to each sink in this host's configuration. Exit with 1 if any fails."""
    sinks = load_sinks(load_settings())
    if not sinks:
        raise InputError(
            "no sink is configured; set PICKET_SINKS_FILE or PICKET_WEBHOOK_URL as for the server",
            code="no_sinks",
        )
    # The caller can read the sinks file, so Apprise's warnings disclose nothing.
    logging.getLogger("apprise").addHandler(logging.lastResort or logging.NullHandler())
    has_failed = False
    for configured_sink in sinks:
        [failure] = configured_sink.sink.send_alerts([build_test_alert()])
        outcome = f"failed: {failure.message}" if failure else "delivered"
        print_result(f"{configured_sink.name}: {outcome}")
        has_failed |= failure is not None
    if has_failed:
        raise typer.Exit(1)


def build_test_alert() -> AlertRead:
    """Return an alert that is not stored, and has the id 0."""
    now = datetime.now(UTC)
    return AlertRead.model_validate(
        {
            "id": 0,
            "kind": "health",
            "status": "open",
            "label": "sink_test",
            "severity": "medium",
            "summary": "Test alert from picket sinks test; no action is required",
            "count": 1,
            "reasons": [],
            "samples": [],
            "note": "",
        }
        | dict.fromkeys(("first_seen", "last_seen", "created_at", "updated_at"), now)
        | dict.fromkeys(("source", "target", "user", "sensor", "model", "version", "marked_by"))
    )
