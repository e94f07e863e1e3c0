"""The `picket hosts` commands."""

from typing import Annotated

import typer
lazy from rich.filesize import decimal as format_bytes

from picket.app.cli.alerts import print_alert_table
from picket.app.cli.backend import Backend
from picket.app.cli.options import CommandGroup, JsonFlag
from picket.app.cli.output import print_diagnostic, print_json, print_result, print_table

commands = CommandGroup(help="Rank hosts by risk, and inspect one host.", no_args_is_help=True)

SensorFilter = Annotated[str | None, typer.Option(help="Only what this sensor has seen.")]


@commands.command("list")
def list_hosts(
    backend: Backend,
    sensor: SensorFilter = None,
    limit: Annotated[int, typer.Option(help="The maximum number of hosts.")] = 50,
    as_json: JsonFlag = False,
) -> None:
    """List the hosts that are involved in alerts, highest risk first."""
    with backend.open_client(analyse=True) as client:
        response = client.hosts.list_hosts(sensor=sensor, limit=limit)
    if as_json:
        print_json(response)
        return
    if not response.hosts:
        print_diagnostic("No host has an open alert. To load logs: picket ingest PATH")
        return
    rows = [
        [
            host.address,
            f"{host.risk:.1f}",
            host.severity,
            host.source_alert_count,
            host.target_alert_count,
            ", ".join(host.labels),
            host.last_seen and f"{host.last_seen:%F %R}",
        ]
        for host in response.hosts
    ]
    headers = ["host", "risk", "severity", "alerts as source", "as target", "labels"]
    print_table([*headers, "last seen (UTC)"], rows)
    if response.total > len(rows):
        print_diagnostic(f"{len(rows)} of {response.total:,} hosts. For more, raise --limit.")


@commands.command("show")
def show_host(
    backend: Backend, address: str, sensor: SensorFilter = None, as_json: JsonFlag = False
) -> None:
    """Show a host's alerts, peers and services."""
    with backend.open_client(analyse=True) as client:
        host = client.hosts.get_host(address, sensor=sensor)
    if as_json:
        print_json(host)
        return
    print_result(
        f"{host.address}: risk {host.risk:.1f}. "
        f"Connections: {host.connection_count:,}. Peers: {host.peer_count:,}."
    )
    if host.alerts:
        print_alert_table(host.alerts, title="\nAlerts")
    peer_rows = [
        [
            peer.address,
            peer.name,
            peer.direction,
            ", ".join(map(str, peer.ports)),
            f"{peer.count:,}",
            format_bytes(peer.sent_bytes),
            format_bytes(peer.received_bytes),
        ]
        for peer in host.peers
    ]
    if peer_rows:
        headers = ["peer", "name", "direction", "ports", "connections", "sent", "received"]
        print_table(headers, peer_rows, title="\nPeers with the most connections")
    service_rows = [
        [item.role, item.protocol, item.port, item.service, f"{item.count:,}", item.peer_count]
        for item in host.services
    ]
    if service_rows:
        headers = ["role", "protocol", "port", "service", "connections", "peers"]
        print_table(headers, service_rows, title="\nServices")
