"""The `picket sensors` commands."""

from picket.app.cli.backend import Backend
from picket.app.cli.options import CommandGroup, JsonFlag
from picket.app.cli.output import format_percent, print_diagnostic, print_json, print_table

commands = CommandGroup(help="Check the health of sensors.", no_args_is_help=True)


@commands.command("list")
def list_sensors(backend: Backend, as_json: JsonFlag = False) -> None:
    """List each sensor's latest batch, and its rate, gaps and flagged fraction over 24 hours."""
    with backend.open_client() as client:
        response = client.monitoring.list_sensors()
    if as_json:
        print_json(response)
        return
    if not response.sensors:
        print_diagnostic("No sensor has sent data. To send logs: picket follow LOG")
        return
    rows = [
        [
            sensor.name,
            f"{sensor.last_seen:%F %R}",
            "yes" if sensor.is_silent else "",
            f"{sensor.connections_per_minute:,.1f}",
            sensor.gap_count,
            sensor.model or "-",
            format_percent(sensor.flagged_fraction),
            format_percent(sensor.false_alarm_budget),
        ]
        for sensor in response.sensors
    ]
    headers = ["sensor", "last seen (UTC)", "silent", "connections/min", "gaps"]
    print_table([*headers, "model", "flagged", "budget"], rows)
