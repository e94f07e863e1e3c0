"""The effect of marks from a capture's first half on the alerts in its second half."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.harness import Harness, Measurement
from picket import Client
from picket.app.db.database import Database
from picket.app.registry.models import store_model
from picket.app.schemas.alerts import AlertRead
from picket.app.schemas.constants import TriageStatus
from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.loading.tables import read_training_table

CAPTURE_NAMES = ("ctu-008-mixed", "ctu-011-mixed", "iot23-34-1")
BASELINE_BY_CAPTURE = dict(
    zip(CAPTURE_NAMES, ("ctu-011-mixed", *CAPTURE_NAMES[:1] * 2), strict=True)
)
"""A baseline from another host stands for a stale model, which raises false alerts."""


@dataclass(frozen=True)
class LabelledCapture:
    halves: tuple[bytes, bytes]
    """Zeek logs of the first and the second half of the capture's duration."""
    middle_time: datetime
    benign_log: bytes
    benign_uids: frozenset[str]

    @classmethod
    def from_path(cls, path: Path) -> LabelledCapture:
        lines = path.read_bytes().splitlines(keepends=True)
        header = [line for line in lines if line.startswith(b"#") and b"#close" not in line]
        rows = [(float(line.split()[0]), line) for line in lines if not line.startswith(b"#")]
        middle = (min(rows)[0] + max(rows)[0]) / 2
        benign_lines = [line for _, line in rows if b"Benign" in line]
        return cls(
            halves=(
                b"".join(header + [line for time, line in rows if time < middle]),
                b"".join(header + [line for time, line in rows if time >= middle]),
            ),
            middle_time=datetime.fromtimestamp(middle, UTC),
            benign_log=b"".join(header + benign_lines),
            benign_uids=frozenset(line.split()[1].decode() for line in benign_lines),
        )

    def is_false_alert(self, alert: AlertRead) -> bool:
        """Return whether the publisher labelled most of the alert's samples as benign."""
        benign_count = sum(sample["uid"] in self.benign_uids for sample in alert.samples)
        return 2 * benign_count > len(alert.samples)

    def train_baseline(self) -> ConnectionModel:
        table, _ = read_training_table([Source.from_bytes("conn.log", self.benign_log)])
        table = replace(table, labels=None, attack_types=None)
        return train_connection_model(table, TrainingOptions())


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    captures = {
        name: LabelledCapture.from_path(harness.data_directory / f"zeek/{name}.conn.log.labeled")
        for name in CAPTURE_NAMES
    }
    database = Database(harness.database_url)
    for name in set(BASELINE_BY_CAPTURE.values()):
        model = captures[name].train_baseline()
        with database.begin_write() as session:
            store_model(session, name, model, actor="benchmark")
    database.close()
    key = harness.create_auth_headers()["Authorization"].removeprefix("Bearer ")
    with (
        harness.start_picket_server(single_core=False) as server,
        Client(server.url, key) as client,
    ):
        yield from measure_marks(client, captures, "no model", {})
        yield from measure_marks(client, captures, "a stale baseline", BASELINE_BY_CAPTURE)


def measure_marks(
    client: Client, captures: dict[str, LabelledCapture], title: str, models: dict[str, str]
) -> Iterator[Measurement]:
    """Replay each capture twice, without and with marks, and compare the second halves."""
    counts: Counter[str] = Counter()
    for name, capture in captures.items():
        control, marked = (
            replay_capture(client, capture, name, models.get(name), has_marks=has_marks)
            for has_marks in (False, True)
        )
        for prefix, alerts in (("control", control), ("marked", marked)):
            false_alerts = list(filter(capture.is_false_alert, alerts))
            counts[prefix] += len(false_alerts)
            counts[f"{prefix} new"] += sum(
                alert.first_seen >= capture.middle_time for alert in false_alerts
            )
        expected = [alert.summary for alert in control if not capture.is_false_alert(alert)]
        counts["true"] += len(expected)
        counts["lost"] += (Counter(expected) - Counter(alert.summary for alert in marked)).total()
    yield Measurement(
        f"False alerts in the second half, with {title}",
        counts["marked"],
        "",
        "Without marks",
        counts["control"],
        better="lower",
        target_ratio=5,
        note=f"{counts['marked new']} and {counts['control new']} of them began in that half",
    )
    name, note = f"True alerts lost, with {title}", f"of {counts['true']}"
    yield Measurement(name, counts["lost"], "", better="lower", target=0, note=note)


def replay_capture(
    client: Client, capture: LabelledCapture, name: str, model: str | None, *, has_marks: bool
) -> list[AlertRead]:
    """Ingest both halves, and return the open and true alerts that are active in the second."""
    sensor = f"{name}.{model}.{has_marks}"
    client.alerts.ingest_lines(capture.halves[0], sensor=sensor, model=model)
    for alert in client.alerts.list_alerts(sensor=sensor, limit=1000).alerts:
        if has_marks:
            status = TriageStatus.FALSE if capture.is_false_alert(alert) else TriageStatus.TRUE
            client.alerts.mark_alert(alert.id, status)
    client.alerts.ingest_lines(capture.halves[1], sensor=sensor, model=model)
    since = capture.middle_time.isoformat()
    return client.alerts.list_alerts(
        sensor=sensor, status=["open", "true"], since=since, limit=1000
    ).alerts
