"""The client's methods, in one class for each group of routes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import IO

import msgspec
from pydantic import RootModel
from pydantic_core import to_json, to_jsonable_python

from picket.app.client.http import HttpSession, quote_path_segment
from picket.app.core.escaping import escape_control_characters
from picket.app.errors import get_http_status
from picket.app.schemas.access import Scope
from picket.app.schemas.alerts import (
    MAX_PAGE_SIZE,
    AlertList,
    AlertPage,
    AlertRead,
    MarkHistory,
    SuppressionList,
    SuppressionPreview,
    SuppressionRead,
)
from picket.app.schemas.baselines import BaselineList, BaselineRead, RenewalUpdate
from picket.app.schemas.connections import Classification, IngestResponse, LogGapCreate
from picket.app.schemas.constants import DEFAULT_MODEL, TriageStatus, validate_name
from picket.app.schemas.hosts import HostDetail, HostList
from picket.app.schemas.jobs import (
    MAX_LABEL_LENGTH,
    DatasetList,
    DatasetRead,
    JobDetail,
    JobList,
    JobRead,
    JobSpec,
    JobStatus,
)
from picket.app.schemas.keys import KeyCreated, KeyList
from picket.app.schemas.models import ModelList, ModelRead, VersionDetail
from picket.app.schemas.monitoring import AuditTrail, DriftReport
from picket.app.schemas.rankings import RankingRead
from picket.app.schemas.sensors import SensorList
from picket.app.schemas.users import (
    BlockHistory,
    BlockVerdict,
    EnrolmentResponse,
    ImportResponse,
    ObserveAck,
    ObserveResponse,
    UserDetail,
    UserPage,
)
from picket.training.commands.histories import Histories, History
from picket.training.commands.metadata import CommandSource, EventId, validate_user_name
from picket.training.commands.parser import extract_command_names, strip_arguments
from picket.training.core.errors import PicketError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.masquerade.options import EnrolOptions
lazy from picket.training.data.verdicts import Detector
lazy from picket.training.loading.reduction import reduce_file
lazy from picket.training.ranking.results import ImportanceLevel, RankingMethod

JOB_POLL_SECONDS = 0.25
RETRY_INTERVAL_SECONDS = 1
RETRY_TIMEOUT_SECONDS = 60

type FeatureValue = str | float | None
type Record = Mapping[str, FeatureValue] | Sequence[FeatureValue]


class Resource:
    """The base class of the route groups, which share one HTTP session."""

    def __init__(self, http: HttpSession) -> None:
        self._send_request = http.send_request
        self._request_model = http.request_model


class AlertsResource(Resource):
    """Log ingestion, alerts and suppressions."""

    def ingest_lines(
        self, lines: bytes, *, sensor: str, model: str | None = None, id: str | None = None
    ) -> IngestResponse:
        """Send complete lines of a sensor's log. The request is idempotent; `id` is its key."""
        query = {"model": model, "sensor": sensor, "id": id}
        headers = {"Content-Type": "text/plain"}
        return self._request_model(
            IngestResponse, "POST", "/ingest", params=query, content=lines, headers=headers
        )

    def report_gap(
        self, id: str, *, sensor: str, log: str, cause: str, since: datetime | None = None
    ) -> None:
        """Record that lines of `log` were lost between `since` and now. `id` is idempotent."""
        gap = LogGapCreate(id=id, log=log, cause=cause, since=since, until=datetime.now(UTC))
        payload = gap.model_dump(mode="json")
        self._send_request("POST", "/ingest/gaps", params={"sensor": sensor}, json=payload)

    def list_alerts(self, **query: object) -> AlertPage:
        """Return one page. Accepts the parameters of `GET /alerts`, such as `status=["open"]`."""
        return self._request_model(AlertPage, "GET", "/alerts", params=query)

    def iterate_pages(self, **filters: object) -> Iterator[AlertPage]:
        """Yield every page of the alerts that match `filters`, newest first."""
        yield (page := self.list_alerts(limit=MAX_PAGE_SIZE, **filters))
        while page.next:
            yield (page := self.list_alerts(limit=MAX_PAGE_SIZE, before=page.next, **filters))

    def get_alert(self, alert_id: int) -> AlertRead:
        return self._request_model(AlertRead, "GET", f"/alerts/{alert_id}")

    def mark_alert(
        self,
        alert_id: int,
        status: TriageStatus,
        *,
        note: str | None = None,
        revision: int | None = None,
    ) -> AlertRead:
        """Mark an alert. If `revision` is set and is not the alert's, the status is 409."""
        payload = {"status": status, "note": note, "revision": revision}
        return self._request_model(AlertRead, "PATCH", f"/alerts/{alert_id}", json=payload)

    def mark_alerts(
        self,
        revision_by_id: Mapping[int, int | None],
        status: TriageStatus,
        *,
        note: str | None = None,
    ) -> AlertList:
        """Mark all of the alerts or none. A revision of None is not checked."""
        alerts = [{"id": id, "revision": revision} for id, revision in revision_by_id.items()]
        payload = {"alerts": alerts, "status": status, "note": note}
        return self._request_model(AlertList, "PATCH", "/alerts", json=payload)

    def list_marks(self, alert_id: int) -> MarkHistory:
        return self._request_model(MarkHistory, "GET", f"/alerts/{alert_id}/marks")

    def create_suppression(self, **rule: object) -> SuppressionRead:
        """Create a rule. Accepts the fields of `POST /suppressions`, such as `label="beacon"`."""
        payload = to_jsonable_python(rule)
        return self._request_model(SuppressionRead, "POST", "/suppressions", json=payload)

    def preview_suppression(self, **rule: object) -> SuppressionPreview:
        """Return what `create_suppression` would hide with the same arguments."""
        path, payload = "/suppressions/preview", to_jsonable_python(rule)
        return self._request_model(SuppressionPreview, "POST", path, json=payload)

    def list_suppressions(self) -> SuppressionList:
        return self._request_model(SuppressionList, "GET", "/suppressions")

    def delete_suppression(self, suppression_id: int) -> None:
        self._send_request("DELETE", f"/suppressions/{suppression_id}")


class ConnectionsResource(Resource):
    """Classification of connection records."""

    def classify_records(
        self,
        records: Sequence[Record],
        *,
        model: str = DEFAULT_MODEL,
        version: int | None = None,
        detector: Detector = "fused",
        explain: bool = False,
    ) -> Classification:
        """Score records, each given by feature name or as values in the model's feature order."""
        return self._request_model(
            Classification,
            "POST",
            "/classify",
            params={"model": model, "version": version, "detector": detector, "explain": explain},
            content=to_json({"records": records}, inf_nan_mode="strings"),
            headers={"Content-Type": "application/json"},
        )


class DatasetsResource(Resource):
    """Uploaded datasets, which are the input of jobs."""

    def upload(self, file: IO[bytes], name: str, label: str | None = None) -> DatasetRead:
        """Upload a table unchanged, or only the connections and names of sensor data.

        Args:
            label: The label column of a sensor's log, if it is not `label`.
        """
        return self.upload_chunks(reduce_file(file, name, label), name, label)

    def upload_chunks(
        self, chunks: Iterator[bytes], name: str, label: str | None = None
    ) -> DatasetRead:
        """Stream the result of `reduce_file` or `reduce_sensor_data` to the server."""
        query = {"kind": "connections", "name": _sanitise_dataset_name(name)}
        query |= {"label": label} if label else {}
        return self._request_model(DatasetRead, "POST", "/datasets", params=query, content=chunks)

    def upload_histories(self, histories: Histories, name: str) -> DatasetRead:
        """Upload the result of `read_history_files`, which contains no command arguments."""
        query = {"kind": "commands", "name": _sanitise_dataset_name(name), "reduced": True}
        content = msgspec.json.encode(histories)
        return self._request_model(DatasetRead, "POST", "/datasets", params=query, content=content)

    def list_datasets(self) -> DatasetList:
        return self._request_model(DatasetList, "GET", "/datasets")

    def delete_dataset(self, dataset_id: int) -> None:
        self._send_request("DELETE", f"/datasets/{dataset_id}")


class HostsResource(Resource):
    """Hosts with their risk, alerts, peers and services."""

    def list_hosts(self, *, sensor: str | None = None, limit: int | None = None) -> HostList:
        query = {"sensor": sensor, "limit": limit}
        return self._request_model(HostList, "GET", "/hosts", params=query)

    def get_host(self, address: str, *, sensor: str | None = None) -> HostDetail:
        path = f"/hosts/{quote_path_segment(address)}"
        return self._request_model(HostDetail, "GET", path, params={"sensor": sensor})


class JobsResource(Resource):
    """Training, ranking and evaluation jobs."""

    def submit(self, spec: JobSpec) -> JobRead:
        """Queue a job and return without waiting for it."""
        return self._request_model(JobRead, "POST", "/jobs", json=spec.model_dump(mode="json"))

    def list_jobs(
        self, status: JobStatus | None = None, *, before: int | None = None, limit: int = 100
    ) -> JobList:
        query = {"status": status, "before": before, "limit": limit}
        return self._request_model(JobList, "GET", "/jobs", params=query)

    def get_job(self, job_id: int) -> JobDetail:
        return self._request_model(JobDetail, "GET", f"/jobs/{job_id}")

    def cancel_job(self, job_id: int) -> JobRead:
        return self._request_model(JobRead, "POST", f"/jobs/{job_id}/cancel")

    def wait(self, job_id: int, progress: ProgressCallback = ignore_progress) -> JobDetail:
        """Poll a job until it finishes, and return it.

        Raises:
            PicketError: With the code `job_failed` or `job_cancelled`, unless the job succeeds.
        """
        while (job := self._get_job_with_retry(job_id)).finished_at is None:
            if job.status == "queued":
                progress(f"Job {job.id} is waiting for a worker", 0)
            elif job.stage:
                progress(job.stage, job.progress)
            time.sleep(JOB_POLL_SECONDS)
        if job.status != "succeeded":
            message = f"job {job.id} {job.status}: {job.log[-1].message}"
            raise PicketError(message, code=f"job_{job.status}", job_id=job.id)
        return job

    def _get_job_with_retry(self, job_id: int) -> JobDetail:
        """Retry on status 503, because a job survives a restart of the server or database."""
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self.get_job(job_id)
            except PicketError as error:
                if get_http_status(error) != 503 or time.monotonic() > deadline:
                    raise
            time.sleep(RETRY_INTERVAL_SECONDS)


class KeysResource(Resource):
    """API keys."""

    def create_key(
        self, name: str, scope: Scope, *, sensors: Sequence[str] = (), users: Sequence[str] = ()
    ) -> KeyCreated:
        """Create a key. `sensors` and `users` restrict what an ingest key may send data for."""
        payload = {"name": name, "scope": scope, "sensors": sensors, "users": users}
        return self._request_model(KeyCreated, "POST", "/keys", json=payload)

    def list_keys(self) -> KeyList:
        return self._request_model(KeyList, "GET", "/keys")

    def revoke_key(self, name: str) -> None:
        self._send_request("DELETE", f"/keys/{quote_path_segment(name)}")


class ModelsResource(Resource):
    """Connection models and their versions. `version=None` selects the live version."""

    def list_models(self) -> ModelList:
        return self._request_model(ModelList, "GET", "/models")

    def get_model(self, name: str) -> ModelRead:
        return self._request_model(ModelRead, "GET", _build_model_path(name))

    def get_version(self, name: str, version: int | None = None) -> VersionDetail:
        return self._request_model(VersionDetail, "GET", self._resolve_version_path(name, version))

    def promote_version(self, name: str, version: int, *, force: bool = False) -> ModelRead:
        """Make a version live. `force` permits one that rejects currently valid requests."""
        path = f"{_build_model_path(name)}/promote"
        payload = {"version": version, "force": force}
        return self._request_model(ModelRead, "POST", path, json=payload)

    def roll_back_version(self, name: str) -> ModelRead:
        return self._request_model(ModelRead, "POST", f"{_build_model_path(name)}/rollback")

    def export_version(self, name: str, version: int | None = None) -> bytes:
        path = f"{self._resolve_version_path(name, version)}/export"
        return self._send_request("GET", path).content

    def import_version(self, name: str, archive: bytes) -> VersionDetail:
        path = f"{_build_model_path(name)}/versions"
        return self._request_model(VersionDetail, "POST", path, content=archive)

    def delete_version(self, name: str, version: int) -> None:
        self._send_request("DELETE", self._resolve_version_path(name, version))

    def delete_model(self, name: str) -> None:
        self._send_request("DELETE", _build_model_path(name))

    def list_baselines(self) -> BaselineList:
        return self._request_model(BaselineList, "GET", "/baselines")

    def set_renewal(self, sensor: str, payload: RenewalUpdate) -> BaselineRead:
        path = f"/baselines/{validate_name(sensor)}"
        return self._request_model(BaselineRead, "PATCH", path, json=to_jsonable_python(payload))

    def _resolve_version_path(self, name: str, version: int | None) -> str:
        number = self.get_model(name).live_version if version is None else version
        return f"{_build_model_path(name)}/versions/{number}"


class MonitoringResource(Resource):
    """The audit log, drift reports, sensor health and Prometheus metrics."""

    def get_audit_trail(self, *, before: int | None = None, limit: int = 100) -> AuditTrail:
        query = {"before": before, "limit": limit}
        return self._request_model(AuditTrail, "GET", "/audit", params=query)

    def get_drift_report(
        self, model: str, version: int | None = None, *, hours: float = 24
    ) -> DriftReport:
        path = f"/models/{quote_path_segment(model)}/drift"
        query = {"version": version, "hours": hours}
        return self._request_model(DriftReport, "GET", path, params=query)

    def list_sensors(self) -> SensorList:
        return self._request_model(SensorList, "GET", "/sensors")

    def get_metrics(self) -> str:
        return self._send_request("GET", "/metrics").text


class RankingsResource(Resource):
    """The feature rankings of stored models."""

    def get_ranking(
        self,
        model: str = DEFAULT_MODEL,
        *,
        version: int | None = None,
        method: RankingMethod = "performance",
        class_name: str | None = None,
        level: ImportanceLevel | None = None,
    ) -> RankingRead:
        query = {"model": model, "version": version, "method": method}
        filters = {"class": class_name, "level": level}
        return self._request_model(RankingRead, "GET", "/rankings", params=query | filters)


class _ObserveResult(RootModel[ObserveResponse | ObserveAck]):
    """The response of `/observe`, whose type depends on the key's scope."""


class UsersResource(Resource):
    """User profiles and masquerade scoring.

    Arguments are removed from command lines before a request is sent. Flag names are kept
    unless `flags` is false.
    """

    def score_block(
        self, user: str, block: Sequence[str], *, source: CommandSource = "plain"
    ) -> BlockVerdict:
        """Score one block of commands without changing the user's profile."""
        path = f"/masquerade/{quote_path_segment(user)}"
        payload = {"commands": list(map(strip_arguments, block)), "source": source}
        return self._request_model(BlockVerdict, "POST", path, json=payload)

    def observe_commands(
        self,
        user: str,
        commands: Sequence[str],
        *,
        id: str | None = None,
        source: CommandSource = "plain",
        flags: bool = True,
        event_ids: Sequence[EventId] | None = None,
        argv0_commands: Sequence[str] | None = None,
    ) -> ObserveResponse | ObserveAck:
        """Append commands to the user's stream. An ingest key receives only an `ObserveAck`.

        `event_ids` and `argv0_commands` describe audit events, one for each of `commands`.
        """
        path = f"/masquerade/{quote_path_segment(user)}/observe"
        command_names = extract_command_names(commands, flags=flags)
        payload: dict[str, object] = {
            "commands": command_names,
            "id": id,
            "source": source,
            "flags": flags,
        }
        if event_ids is not None:
            payload["event_ids"] = list(event_ids)
        if argv0_commands is not None:
            payload["argv0_commands"] = extract_command_names(argv0_commands, flags=flags)
        return self._request_model(_ObserveResult, "POST", path, json=payload).root

    def enrol_users(
        self,
        histories: Mapping[str, History],
        options: EnrolOptions | None = None,
        *,
        promote: bool = False,
    ) -> EnrolmentResponse:
        """Train a profile version for each user in the result of `read_history_files`."""
        options = options or EnrolOptions()
        flags = any(history.flags for history in histories.values())
        payload = {
            "users": {
                user: {
                    "commands": extract_command_names(history.commands, flags=flags),
                    "source": history.source,
                    "event_range": history.event_range,
                }
                for user, history in histories.items()
            },
            "method": options.method,
            "false_alarm_budget": options.false_alarm_budget,
            "flags": flags,
            "promote": promote,
        }
        return self._request_model(EnrolmentResponse, "POST", "/users", json=payload)

    def list_users(
        self, *, search: str | None = None, after: str | None = None, limit: int | None = None
    ) -> UserPage:
        query = {"search": search, "after": after, "limit": limit}
        return self._request_model(UserPage, "GET", "/users", params=query)

    def get_user(self, user: str) -> UserDetail:
        return self._request_model(UserDetail, "GET", _build_user_path(user))

    def list_blocks(self, user: str, *, limit: int | None = None) -> BlockHistory:
        path = f"{_build_user_path(user)}/blocks"
        return self._request_model(BlockHistory, "GET", path, params={"limit": limit})

    def promote_version(self, user: str, version: int) -> UserDetail:
        path = f"{_build_user_path(user)}/promote"
        return self._request_model(UserDetail, "POST", path, json={"version": version})

    def roll_back_version(self, user: str) -> UserDetail:
        return self._request_model(UserDetail, "POST", f"{_build_user_path(user)}/rollback")

    def undo_learning(self, user: str, to: int = 0) -> UserDetail:
        """Discard the blocks that the live version learned after block number `to`."""
        path = f"{_build_user_path(user)}/undo"
        return self._request_model(UserDetail, "POST", path, json={"to": to})

    def export_version(self, user: str, version: int | None = None) -> bytes:
        path = f"{_build_user_path(user)}/export"
        return self._send_request("GET", path, params={"version": version}).content

    def import_version(self, user: str, archive: bytes, *, promote: bool = False) -> ImportResponse:
        path = f"{_build_user_path(user)}/import"
        query = {"promote": promote}
        return self._request_model(ImportResponse, "POST", path, params=query, content=archive)

    def erase_user(self, user: str) -> None:
        self._send_request("DELETE", _build_user_path(user))


def _sanitise_dataset_name(name: str) -> str:
    return escape_control_characters(name).replace("\n", " ")[-MAX_LABEL_LENGTH:]


def _build_model_path(name: str) -> str:
    return f"/models/{validate_name(name)}"


def _build_user_path(user: str) -> str:
    return f"/users/{quote_path_segment(validate_user_name(user))}"
