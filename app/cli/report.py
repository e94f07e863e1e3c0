"""Renders the result of `picket analyze` as one HTML page with no script or external resource."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from string.templatelib import Template

from picket.app.cli.output import format_display_value
from picket.app.core.escaping import escape_control_characters
from picket.app.schemas.alerts import AnalysisRead, DetectionRead

MAX_ALERTS_PER_SECTION = 500
TIMELINE_WIDTH = 1000
TIMELINE_HEIGHT = 40
MIN_BAR_SIZE = 3
AXIS_LABEL_COUNT = 4

STYLESHEET = """
:root { color-scheme: light dark; --muted: light-dark(#59636e, #9198a1);
  --line: light-dark(#d1d9e0, #3d444d); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h3 { font-size: 1rem; margin: .8rem 0 .3rem; }
.high { --colour: light-dark(#cf222e, #ff7b72); }
.medium { --colour: light-dark(#9a6700, #d29922); }
.low { --colour: var(--muted); }
.muted, th, .axis { color: var(--muted); font-size: .85rem; font-weight: normal; }
.alert { border-top: 1px solid var(--line); padding: .6rem 0; }
.alert b { color: var(--colour); margin-right: .5rem; }
summary { cursor: pointer; }
svg { display: block; width: 100%; height: 2.2rem; fill: var(--colour);
  border-bottom: 1px solid var(--line); }
.axis { display: flex; justify-content: space-between; gap: 1rem; position: sticky; top: 0;
  background: Canvas; padding: .3rem 0; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: .85rem; white-space: nowrap; }
td, th { padding: .1rem 1rem .1rem 0; text-align: left; }
"""

type TimeRange = tuple[float, float]
"""The first and last time of the shared axis, in seconds since 1970."""


def render_report(analysis: AnalysisRead, input_names: Sequence[str], notes: Sequence[str]) -> str:
    """Return the page: medium and high alerts, then low ones, with timelines on one time axis."""
    alerts = analysis.alerts
    counts = Counter(alert.severity.value for alert in alerts)
    urgent_alerts = [alert for alert in alerts if alert.severity != "low"]
    low_alerts = [alert for alert in alerts if alert.severity == "low"]
    return _render_html(t"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Picket analysis</title><style>{Template(STYLESHEET)}</style>
<h1>Picket analysis</h1>
<p>{analysis.connection_count:,} connections in {", ".join(input_names)}.
Alerts: {counts["high"]:,} high, {counts["medium"]:,} medium and {counts["low"]:,} low.</p>
{[t'<p class="muted">{note}</p>' for note in notes]}
{_build_section("High and medium alerts", urgent_alerts)}
{_build_section("Low alerts", low_alerts)}
</html>
""")


def _build_section(title: str, alerts: Sequence[DetectionRead]) -> Template:
    if not alerts:
        return t"<h2>{title}</h2><p>None.</p>"
    listed_alerts = alerts[:MAX_ALERTS_PER_SECTION]
    start = min(alert.first_seen for alert in listed_alerts).timestamp()
    end = max(start + 1, max(alert.last_seen for alert in listed_alerts).timestamp())
    step = (end - start) / (AXIS_LABEL_COUNT - 1)
    ticks = [datetime.fromtimestamp(start + index * step, UTC) for index in range(AXIS_LABEL_COUNT)]
    caption = (
        "Most urgent first. Bars show connections over time. Select an alert for its evidence."
    )
    if len(alerts) > len(listed_alerts):
        caption += f" This page lists {len(listed_alerts):,} of {len(alerts):,}; --json lists all."
    return t"""<section><h2>{title}</h2><p class="muted">{caption}</p>
<div class="axis">{[t"<span>{tick:%F %R} UTC</span>" for tick in ticks]}</div>
{[_build_alert(alert, (start, end)) for alert in listed_alerts]}</section>"""


def _build_alert(alert: DetectionRead, time_range: TimeRange) -> Template:
    hosts = [
        t"<h3>{title}</h3><p>{[t'{host.address} ({host.count:,}) ' for host in top]}</p>"
        for title, top in (("Top sources", alert.top_sources), ("Top targets", alert.top_targets))
        if top
    ]
    columns = list(dict.fromkeys(name for sample in alert.samples for name in sample))
    sample_rows = [[sample.get(name) for name in columns] for sample in alert.samples]
    return t"""<details class="alert {alert.severity}">
<summary><b>{alert.severity} · {alert.label}</b> {alert.summary}
{_build_timeline(alert, time_range)}</summary>
<p class="muted">{alert.first_seen:%F %T} to {alert.last_seen:%F %T} UTC</p>
<h3>Reasons</h3><ul>{[t"<li>{reason['text']}</li>" for reason in alert.reasons]}</ul>{hosts}
<h3>Samples</h3><div class="table"><table><tr>{[t"<th>{name}</th>" for name in columns]}</tr>
{[_build_table_row(row) for row in sample_rows]}</table></div></details>
"""


def _build_table_row(values: Iterable[object]) -> Template:
    cells = ["" if value is None else format_display_value(value) for value in values]
    return t"<tr>{[t'<td>{cell}</td>' for cell in cells]}</tr>"


def _build_timeline(alert: DetectionRead, time_range: TimeRange) -> Template:
    """Draw the alert's connection counts as bars, over a line from its first to its last time."""
    start, end = time_range
    scale = (TIMELINE_WIDTH - MIN_BAR_SIZE) / (end - start)
    left = (alert.first_seen.timestamp() - start) * scale
    width = (alert.last_seen - alert.first_seen).total_seconds() * scale
    bar_width = width / max(len(alert.timeline), 1)
    max_count = max(alert.timeline, default=0)
    bars = [(left, width, 1.0)] + [
        (left + index * bar_width, bar_width * 0.85, TIMELINE_HEIGHT * count / max_count)
        for index, count in enumerate(alert.timeline)
        if count
    ]
    path = "".join(
        f"M{x:.1f} {TIMELINE_HEIGHT}h{max(width, MIN_BAR_SIZE):.1f}v-{max(height, 2):.1f}H{x:.1f}z"
        for x, width, height in bars
    )
    return t"""<svg viewBox="0 0 {TIMELINE_WIDTH} {TIMELINE_HEIGHT}" preserveAspectRatio="none"
role="img" aria-label="Timeline; at most {max_count:,} per interval"><path d="{path}"/></svg>"""


def _render_html(template: Template) -> str:
    """Join a template's parts. Values are escaped; nested templates and lists of them are not."""
    parts = []
    for part in template:
        if isinstance(part, str):
            parts.append(part)
        elif isinstance(part.value, Template):
            parts.append(_render_html(part.value))
        elif isinstance(part.value, list):
            parts += map(_render_html, part.value)
        else:
            text = format(part.value, part.format_spec)
            parts.append(html.escape(escape_control_characters(text)))
    return "".join(parts)
