"""Writes docs/benchmark-results.md, and the summary table in docs/benchmarks.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.harness import ROOT, Measurement

TOPIC_TITLES = {
    "behaviour": "Behaviour detectors",
    "serving": "Scoring over HTTP",
    "commands": "Whole commands",
    "svm": "SVMs",
    "ranking": "Feature ranking",
    "som": "The SOM and the fused detector",
    "masquerade": "Masquerade detection",
    "users": "Masquerade detection over HTTP",
    "traffic": "Zeek logs",
    "captures": "Packet captures",
    "flows": "Flow exports",
    "ingest": "Ingest",
    "stream": "A slow sensor",
    "follow": "A day of `follow`",
    "operations": "Operations",
    "jobs": "Jobs on a busy host",
    "baselines": "Baselines on real logs",
    "renewal": "Thirty days without an operator",
    "triage": "Triage",
    "console": "The console",
}
# Maps a measurement's name to its label in the summary. The first row with that name is used.
SUMMARY_LABELS = {
    "Server: rank of the planted beacon": "Rank of the planted beacon in three days of a server",
    "Generated office: false alerts in 100 host-days": (
        "False alerts per 100 host-days in a generated office"
    ),
    "Beacons missed at equal false alerts": "Beacons missed there, at equal false alerts",
    "Capture of 5,034,610 packets to connections, whole process": "Read 5 million packets",
    "/ingest, Zeek TSV in batches of 5,000 lines": "Ingest a Zeek log, on one core",
    "`picket classify`, 1,000,000 synthetic lines of conn.log to CSV": (
        "Classify a Zeek log of a million lines"
    ),
    "/classify, 1 record": "Score one record per request, on one core",
    "/classify, 1 record, p99": "99th-percentile latency of those requests",
    "/classify, 1,000 records": "Score 1,000 records per request, on one core",
    "`/masquerade/{user}`, 100 names": "Score a block of 100 commands, on one core",
    "`picket train connections`, KDD-99": "Train on KDD-99 (494,021 rows)",
    "`picket train connections`, ten times the rows: memory": (
        "Memory to train on ten times those rows"
    ),
    "Server memory with 10,000 users, each scored": "Server memory with 10,000 users",
    "Server start-up, until ready": "Start the server",
    "GET /alerts among 100,000, slowest of 4 searches": "Search 100,000 alerts",
    "Fused, corrected.gz: cost": "KDD Cup cost on the KDD-99 test set (lower is better)",
    "Fused, corrected.gz: false alarms": "False alarms on the KDD-99 test set",
    "Fused, KDDTest+: binary accuracy": "Attack-or-normal accuracy on the NSL-KDD test set",
    "Fused, attack types held out of KDDTrain+: mean detection": (
        "Detection of attack types absent from training, NSL-KDD"
    ),
    "Accuracy on UNSW-NB15": "Accuracy of the SVMs on UNSW-NB15",
    "Accuracy on CIC-IDS2017": "Accuracy of the SVMs on CIC-IDS2017",
    "F1, ctu-008 to ctu-011": "F1 on a Zeek capture, trained on another",
    "Without labels, ctu-011: alerts on later benign rows": (
        "False alerts on benign Zeek connections, trained without labels"
    ),
    "`observe`, users 26-50: hits at the calibrated threshold": (
        "Masquerade blocks detected, Schonlau's users 26-50"
    ),
    "`observe`, users 26-50: false alarms at the calibrated threshold": (
        "False alarms on those users' own blocks"
    ),
}
DOCS_DIRECTORY = ROOT / "docs"
RESULTS_INTRODUCTION = (
    "# Benchmark results\n\n"
    "`make bench` generates this page. [Benchmarks](benchmarks.md) gives the hardware and the\n"
    "method, and defines the columns and terms.\n"
)
RESULTS_HEADER = (
    "| Measurement | Picket | Peer | Ratio | Target | Met | Peak MB | Note |\n"
    "|---|---|---|---|---|---|---|---|\n"
)
SUMMARY_HEADER = "| Measurement | Picket | Peer | Ratio |\n|---|---|---|---|\n"


def update_pages(
    topic: str, measurements: Sequence[Measurement], directory: Path = DOCS_DIRECTORY
) -> None:
    """Replace the table of `topic` in the results page, and regenerate the summary table."""
    results_path, summary_path = directory / "benchmark-results.md", directory / "benchmarks.md"
    tables = dict(re.findall(r"^## (.+)\n\n((?:\|.*\n)+)", results_path.read_text(), re.MULTILINE))
    rows = "".join(f"{format_row(measurement)}\n" for measurement in measurements)
    tables[TOPIC_TITLES[topic]] = RESULTS_HEADER + rows
    results = RESULTS_INTRODUCTION + "".join(
        f"\n## {title}\n\n{tables[title]}" for title in TOPIC_TITLES.values() if title in tables
    )
    results_path.write_text(results)

    before, _, remainder = summary_path.read_text().partition(SUMMARY_HEADER)
    after = remainder.partition("\n\n")[2]
    summary_path.write_text(f"{before}{format_summary(results)}\n{after}")


def format_summary(results: str) -> str:
    """Return the summary table for the text of the results page."""
    rows = [line[2:].split(" | ") for line in results.splitlines() if line.startswith("| ")]
    cells_by_name = {cells[0]: cells[1:4] for cells in reversed(rows)}
    return SUMMARY_HEADER + "".join(
        f"{_join_cells([label, *cells_by_name[name]])}\n" for name, label in SUMMARY_LABELS.items()
    )


def format_row(measurement: Measurement) -> str:
    """Return the Markdown row for `measurement` in the results page."""
    targets = []
    if measurement.target is not None:
        operator = "≥" if measurement.better == "higher" else "≤"
        targets.append(f"{operator} {_format_number(measurement.target)}")
    if measurement.target_ratio is not None:
        targets.append(f"≥ {measurement.target_ratio:.3g}x")
    peer_value, ratio = measurement.peer_value, measurement.ratio
    cells = [
        measurement.name,
        f"{_format_number(measurement.value)} {measurement.unit}".strip(),
        "" if peer_value is None else f"{measurement.peer}: {_format_number(peer_value)}",
        "" if ratio is None else f"{_format_number(ratio, digits=3)}x",
        ", ".join(targets),
        {True: "yes", False: "**no**", None: ""}[measurement.meets_target],
        "" if measurement.peak_mb is None else f"{measurement.peak_mb:,.0f}",
        measurement.note,
    ]
    return _join_cells(cells)


def _join_cells(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"
