"""The `picket alerts` commands."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from picket.app.cli.backend import Backend
from picket.app.cli.options import CommandGroup, JsonFlag
from picket.app.cli.output import (
    format_display_value,
    print_diagnostic,
    print_json,
    print_result,
    print_table,
)
from picket.app.schemas.constants import (
    AlertKind,
    AlertOrder,
    AlertStatus,
    EndpointSide,
    ExportFormat,
    Severity,
    TriageStatus,
)
from picket.training.core.errors import InputError
lazy from picket.app.schemas.alerts import AlertRead, SuppressionRead, serialise_alerts

RULE_CONDITIONS = (
    "label", "source", "target", "port", "protocol", "domain", "user", "sensor", "max_severity",
)  # fmt: skip

commands = CommandGroup(help="Search, mark, suppress and export alerts.", no_args_is_help=True)

declare_filter = functools.partial(typer.Option, rich_help_panel="Filters")
TextFilter = Annotated[str | None, declare_filter(help="An exact match.")]
NetworkFilter = Annotated[str | None, declare_filter(help="An address or a network.")]
TimeFilter = Annotated[
    str | None,
    declare_filter(help="An age such as 24h or 7d, or a UTC time such as 2026-03-01T14:30."),
]
NetworkOption = Annotated[str | None, typer.Option(help="An address or a network.")]
NoteOption = Annotated[str | None, typer.Option(help="A comment for other analysts.")]


@dataclass
class AlertFilterOptions:
    """The filters of `GET /alerts`, under the same names."""

    status: Annotated[
        list[AlertStatus] | None, declare_filter(help="Repeatable. Default: open, true and false.")
    ] = None
    kind: Annotated[AlertKind | None, declare_filter()] = None
    severity: Annotated[Severity | None, declare_filter(help="The minimum severity.")] = None
    label: TextFilter = None
    sensor: TextFilter = None
    model: TextFilter = None
    user: TextFilter = None
    source: NetworkFilter = None
    target: NetworkFilter = None
    host: NetworkFilter = None
    port: Annotated[int | None, declare_filter(help="The target port.")] = None
    domain: TextFilter = None
    since: TimeFilter = None
    until: TimeFilter = None

    def to_query(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value or value == 0}


@dataclass
class SuppressionOptions:
    """The fields of `POST /suppressions`, under the same names."""

    label: Annotated[str | None, typer.Option(help="Such as beacon or port_scan.")] = None
    source: NetworkOption = None
    target: NetworkOption = None
    port: Annotated[int | None, typer.Option(help="The target port.")] = None
    protocol: Annotated[str | None, typer.Option(help="tcp, udp or icmp.")] = None
    domain: Annotated[str | None, typer.Option(help="This domain or a subdomain.")] = None
    user: Annotated[str | None, typer.Option(help="A name, or a pattern with * and ?.")] = None
    host: Annotated[str | None, typer.Option(help="An address on --side.")] = None
    network: Annotated[str | None, typer.Option(help="A network on --side.")] = None
    side: Annotated[
        EndpointSide, typer.Option(help="The endpoint that --host or --network must match.")
    ] = EndpointSide.SOURCE
    expires_at: Annotated[
        str | None, typer.Option("--expires", help="A duration such as 7d, or a UTC time.")
    ] = None
    note: NoteOption = None


@commands.command("list")
def list_alerts(
    filters: AlertFilterOptions,
    backend: Backend,
    limit: Annotated[int, typer.Option(help="The page size.")] = 50,
    before: Annotated[int | None, typer.Option(help="Start after the alert with this id.")] = None,
    order: Annotated[AlertOrder, typer.Option(help="The sort order.")] = AlertOrder.URGENCY,
    as_json: JsonFlag = False,
) -> None:
    """List alerts."""
    with backend.open_client(analyse=True) as client:
        page = client.alerts.list_alerts(
            limit=limit, before=before, order=order, **filters.to_query()
        )
    if as_json:
        print_json(page)
        return
    if not page.alerts:
        print_diagnostic("No alert matches. For low-severity alerts: --status watching")
        return
    print_alert_table(page.alerts)
    if page.next:
        print_diagnostic(
            f"{len(page.alerts)} of {page.total:,}. For the next page: --before {page.next}"
        )


def print_alert_table(alerts: Sequence[AlertRead], title: str | None = None) -> None:
    """Print one row for each alert, naming its user or source if the summary does not."""
    rows = []
    for alert in alerts:
        subject, summary = alert.user or alert.source, alert.summary
        if subject and subject not in summary:
            summary = f"{subject}: {summary}"
        last_seen = f"{alert.last_seen:%F %R}"
        rows.append([alert.id, alert.severity, alert.status, alert.label, last_seen, summary])
    headers = ["id", "severity", "status", "label", "last seen (UTC)", "summary"]
    print_table(headers, rows, title=title)


@commands.command("export")
def export_alerts(
    filters: AlertFilterOptions,
    backend: Backend,
    output_format: Annotated[ExportFormat, typer.Option("--format")] = ExportFormat.CSV,
) -> None:
    """Print every matching alert, with its reasons and samples."""
    with backend.open_client(analyse=True) as client:
        pages = (page.alerts for page in client.alerts.iterate_pages(**filters.to_query()))
        sys.stdout.writelines(serialise_alerts(pages, output_format))


@commands.command("show")
def show_alert(backend: Backend, alert_id: int, as_json: JsonFlag = False) -> None:
    """Show an alert with its reasons and sample records."""
    with backend.open_client() as client:
        alert = client.alerts.get_alert(alert_id)
    if as_json:
        print_json(alert)
        return
    fields = alert.model_dump(mode="json", exclude={"reasons", "samples", "timeline"})
    for name in ("top_sources", "top_targets"):
        fields[name] = ", ".join(f"{host['address']} ({host['count']:,})" for host in fields[name])
    for name, value in fields.items():
        if value not in (None, ""):
            print_result(f"{name.replace('_', ' '):<14} {value}")
    print_result("\nReasons")
    for reason in alert.reasons:
        print_result(reason.get("text") or _format_fields(reason))
    print_result("\nSamples")
    for sample in alert.samples:
        print_result(_format_fields(sample))


def _format_fields(record: dict[str, object]) -> str:
    fields = [(name, value) for name, value in record.items() if value is not None]
    return " ".join(f"{name}={format_display_value(value)}" for name, value in fields)


@commands.command("mark")
def mark_alerts(
    backend: Backend,
    alert_ids: list[int],
    status: TriageStatus,
    note: NoteOption = None,
    revision: Annotated[
        int | None, typer.Option(help="Fail unless the alert still has this revision.")
    ] = None,
) -> None:
    """Mark alerts as true or false, or reopen them. A false mark suppresses recurrences."""
    if revision is not None and len(alert_ids) > 1:
        message = f"--revision requires one alert id, not {len(alert_ids)}"
        raise InputError(message, code="ambiguous_revision")
    with backend.open_client() as client:
        marked = client.alerts.mark_alerts(dict.fromkeys(alert_ids, revision), status, note=note)
        rule_by_id = {rule.id: rule for rule in client.alerts.list_suppressions().suppressions}
    for alert in marked.alerts:
        print_diagnostic(f"Alert {alert.id} is marked {status}.")
        if rule := rule_by_id.get(alert.suppression_id or 0):
            _print_rule(rule)
        elif status == TriageStatus.FALSE:
            print_diagnostic(
                "Recurrences are not suppressed: the alert is low, has no hosts, "
                "or has the behaviour and parties of a true alert."
            )


@commands.command("history")
def list_marks(backend: Backend, alert_id: int, as_json: JsonFlag = False) -> None:
    """List an alert's marks and notes, oldest first."""
    with backend.open_client() as client:
        history = client.alerts.list_marks(alert_id)
    if as_json:
        print_json(history)
        return
    rows = [[f"{mark.at:%F %R}", mark.actor, mark.status, mark.note] for mark in history.marks]
    print_table(["time (UTC)", "marked by", "status", "note"], rows)


@commands.command("suppress")
def create_suppression(
    options: SuppressionOptions,
    backend: Backend,
    preview: Annotated[
        bool, typer.Option("--preview", help="List what the rule would hide; do not create it.")
    ] = False,
) -> None:
    """Suppress the open and future alerts that meet all of the conditions."""
    fields = {name: value for name, value in asdict(options).items() if value is not None}
    with backend.open_client(analyse=True) as client:
        if not preview:
            _print_rule(client.alerts.create_suppression(**fields))
            return
        result = client.alerts.preview_suppression(**fields)
    if result.alerts:
        print_alert_table(result.alerts)
    print_diagnostic(
        f"Open alerts that the rule would hide: {result.open_count:,}. It also matches "
        f"{result.true_count:,} marked true and {result.false_count:,} marked false."
    )


def _print_rule(rule: SuppressionRead) -> None:
    print_diagnostic(f"Suppression {rule.id}: {_format_conditions(rule)}")
    print_diagnostic(f"Alerts hidden: {rule.hit_count:,}. To undo: picket alerts lift {rule.id}")


def _format_conditions(rule: SuppressionRead) -> str:
    return _format_fields({name: getattr(rule, name) for name in RULE_CONDITIONS})


@commands.command("suppressions")
def list_suppressions(backend: Backend, as_json: JsonFlag = False) -> None:
    """List the suppressions."""
    with backend.open_client() as client:
        response = client.alerts.list_suppressions()
    if as_json:
        print_json(response)
        return
    rows = [
        [
            rule.id,
            _format_conditions(rule),
            rule.hit_count,
            rule.last_hit_at and f"{rule.last_hit_at:%F %R}",
            rule.expires_at and f"{rule.expires_at:%F %R}",
            rule.alert_id,
            rule.created_by,
            rule.note,
        ]
        for rule in response.suppressions
    ]
    headers = [
        "id",
        "conditions",
        "hits",
        "last hit",
        "expires",
        "from alert",
        "created by",
        "note",
    ]
    print_table(headers, rows)


@commands.command("lift")
def delete_suppression(backend: Backend, suppression_id: int) -> None:
    """Delete a suppression and reopen the alerts that it suppressed."""
    with backend.open_client() as client:
        client.alerts.delete_suppression(suppression_id)
    print_diagnostic(f"Deleted suppression {suppression_id}.")
