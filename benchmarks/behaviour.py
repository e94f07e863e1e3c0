"""Detection and false alerts of the behaviour detectors, on real logs and a generated office."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Harness, Measurement
from benchmarks.peers.rita_formula import score_pairs
from picket.training.behaviour.analysis import analyse_activity
from picket.training.behaviour.traffic import DAY, HOUR, extend_history
from picket.training.data.activity import Activity
from picket.training.data.detections import Detection
from picket.training.data.sources import Source
from picket.training.datasets.office import ATTACK_LABELS, Office, write_zeek_logs
from picket.training.loading.sensor_data import read_sensor_data

HELD_OUT_SEEDS = (101, 102, 103)
"""The detectors' thresholds were chosen without looking at these offices."""
HOST_COUNT, DAY_COUNT, ATTACKS_PER_LABEL = 200, 7, 10
DESKTOP_BY_PATH = {
    "ctu-008-mixed.conn.log.labeled": "147.32.81.167",
    "ctu-011-mixed.conn.log.labeled": "147.32.83.165",
    "ubuntu-benign-day": "192.168.1.109",
}
SERVER, SERVER_ATTACKER = "64.225.56.201", "73.54.23.243"
BEACON_PERIODS = (30, 300, 1800, 3 * HOUR)
BEACON_JITTERS = (0, 0.2, 0.5, 0.8)
BEACONS_PER_CELL = 6


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    logs = harness.data_directory / "zeek"
    desktops = {host: read_activity(logs / path) for path, host in DESKTOP_BY_PATH.items()}
    yield from measure_real_attacks(logs)
    yield from measure_desktops(desktops)
    yield from measure_offices(harness, desktops)
    yield from measure_beacons(harness, desktops)


def read_activity(path: Path) -> Activity:
    return read_sensor_data([Source.from_path(path)]).build_activity()


def find_alerts(activity: Activity, history: pl.DataFrame | None = None) -> list[Detection]:
    """Return the medium and high detections, most urgent first."""
    detections = analyse_activity(activity, history).detections
    return [detection for detection in detections if detection.severity != "low"]


def measure_real_attacks(logs: Path) -> Iterator[Measurement]:
    alerts = find_alerts(read_activity(logs / "server-3-days.tar"))
    parties = [(alert.label, alert.source) for alert in alerts]
    for label in ("beacon", "long_connection"):
        rank = parties.index((label, SERVER_ATTACKER)) + 1
        yield Measurement(
            f"Server: rank of the planted {label}", rank, "", better="lower", target=5
        )
    yield Measurement("Server: alerts a day", len(alerts) / 3, "", better="lower", target=10)
    blaming_count = sum(alert.source == SERVER for alert in alerts)
    yield Measurement("Server: alerts that blame it", blaming_count, "", better="lower", target=0)
    for name, path, peer in (
        ("34-1", "iot23-34-1.conn.log.labeled", "185.244.25.235"),
        ("20-1", "iot23-20-1.conn.csv", "66.85.157.90"),
    ):
        alerts = find_alerts(read_activity(logs / path))
        rank = [alert.target for alert in alerts].index(peer) + 1
        note = f"{alerts[rank - 1].label}, of {len(alerts)} alerts"
        yield Measurement(f"IoT-23 {name}: rank of the C&C", rank, "", better="lower", note=note)


def measure_desktops(desktops: dict[str, Activity]) -> Iterator[Measurement]:
    whole_days, second_halves = [], []
    for host, activity in desktops.items():
        whole_days.append([alert for alert in find_alerts(activity) if alert.source == host])
        middle = activity.connections.select((pl.min("time") + pl.max("time")) / 2).item()
        baseline = analyse_activity(activity.filter_rows(pl.col("time") < middle)).traffic
        later = find_alerts(
            activity.filter_rows(pl.col("time") >= middle), extend_history(baseline)
        )
        second_halves += [alert for alert in later if alert.source == host]
    high_count = sum(alert.severity == "high" for alerts in whole_days for alert in alerts)
    for name, count, target in (
        ("most alerts on one host-day", max(map(len, whole_days)), 2),
        ("high alerts", high_count, 0),
        ("all alerts, with the first half as baseline", len(second_halves), 1),
    ):
        yield Measurement(
            f"Three benign desktops: {name}", count, "", better="lower", target=target
        )


def build_office_activity(
    office: Office, desktops: dict[str, Activity], directory: Path
) -> Activity:
    """Return the office's logs, with each real desktop's own traffic added on one weekday."""
    write_zeek_logs(office.build_logs(), directory)
    parts = [read_activity(directory)]
    for index, (host, activity) in enumerate(desktops.items()):
        own = activity.filter_rows(pl.col("source") == host)
        shift = office.start + index * DAY - own.connections.select(pl.min("time")).item()
        columns = [
            pl.col("time") + shift,
            pl.lit(f"10.0.99.{index + 1}", pl.Categorical).alias("source"),
        ]
        no_flags = [
            pl.lit(None, pl.Boolean).alias(f"is_{side}_local") for side in ("source", "target")
        ]
        parts.append(
            Activity(
                own.connections.with_columns(*columns, *no_flags), own.events.with_columns(columns)
            )
        )
    return Activity.concatenate(parts)


def measure_offices(harness: Harness, desktops: dict[str, Activity]) -> Iterator[Measurement]:
    seeds = (0,) if harness.quick else HELD_OUT_SEEDS
    named_counts: Counter[str] = Counter()
    false_alert_count = 0
    for seed in seeds:
        office = Office(HOST_COUNT, DAY_COUNT, seed)
        sources = np.random.default_rng(seed).permutation(office.hosts).tolist()
        for label, source in zip(ATTACKS_PER_LABEL * ATTACK_LABELS, sources, strict=False):
            office.add_attack(label, source)
        alerts = find_alerts(build_office_activity(office, desktops, harness.work_directory))
        expected = {(attack.label, attack.source) for attack in office.attacks}
        found = [(alert.label, alert.source) for alert in alerts]
        named_counts.update(label for label, _ in expected.intersection(found))
        false_alert_count += sum(party not in expected for party in found)
    attack_count = ATTACKS_PER_LABEL * len(seeds)
    for label in ATTACK_LABELS:
        percentage = 100 * named_counts[label] / attack_count
        note = f"{attack_count} attacks"
        yield Measurement(f"Generated office: {label} named", percentage, "%", target=95, note=note)
    rate = 100 * false_alert_count / (HOST_COUNT * DAY_COUNT * len(seeds))
    note = f"{false_alert_count} alerts"
    name = "Generated office: false alerts in 100 host-days"
    yield Measurement(name, rate, "", better="lower", target=1, note=note)


def measure_beacons(harness: Harness, desktops: dict[str, Activity]) -> Iterator[Measurement]:
    """Compare with RITA's formula, at the threshold that gives it as many false alerts."""
    office = Office(HOST_COUNT, DAY_COUNT, 0 if harness.quick else HELD_OUT_SEEDS[0])
    rng = np.random.default_rng(0)
    cells = [(period, jitter) for period in BEACON_PERIODS for jitter in BEACON_JITTERS]
    cell_by_source = dict(
        zip(rng.permutation(office.hosts).tolist(), BEACONS_PER_CELL * cells, strict=False)
    )
    for source, cell in cell_by_source.items():
        office.add_beacon(source, office.start + rng.uniform(0, 3 * DAY), *cell)
    analysis = analyse_activity(build_office_activity(office, desktops, harness.work_directory))
    beacons = [
        detection.source
        for detection in analysis.detections
        if detection.label == "beacon" and detection.severity != "low"
    ]
    false_alert_count = sum(source not in cell_by_source for source in beacons)

    scores = score_pairs(analysis.traffic.connections.filter(direction="outbound"))
    # A beacon's peer is the only one that its source, and no other host, uses.
    is_beacon = pl.col("source").is_in(list(cell_by_source)) & (pl.col("user_count") == 1)
    threshold = scores.remove(is_beacon)["score"].sort(descending=True)[false_alert_count]
    rita_sources = set(scores.filter(is_beacon, pl.col("score") > threshold)["source"])

    for axis, values, unit in ((0, BEACON_PERIODS, " s"), (1, BEACON_JITTERS, "")):
        for value in values:
            sources = {source for source, cell in cell_by_source.items() if cell[axis] == value}
            name = f"period {value:,}{unit}" if unit else f"jitter ±{value:.0%}"
            yield Measurement(
                f"Beacons detected, {name}",
                100 * len(sources.intersection(beacons)) / len(sources),
                "%",
                "RITA's formula",
                100 * len(sources & rita_sources) / len(sources),
            )
    yield Measurement(
        "Beacons missed at equal false alerts",
        len(cell_by_source.keys() - set(beacons)),
        f"of {len(cell_by_source)}",
        "RITA's formula",
        len(cell_by_source.keys() - rita_sources),
        better="lower",
        target_ratio=2,
        note=f"{false_alert_count} false alerts each; RITA's threshold is {threshold:.3f}",
    )
