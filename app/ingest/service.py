"""The /ingest transaction. A batch's activity, stream state and response are committed together.

The alerts follow from a later analysis of the stream's window: see `analysis`.
"""

from dataclasses import dataclass
from functools import partial

import msgspec
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from picket.app.baselines.samples import encode_rows
from picket.app.baselines.state import (
    find_live_version,
    get_own_model_name,
    is_own_model,
    record_scoring_model,
)
from picket.app.db.baseline_tables import BaselineRow, FeatureSampleRow
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import StreamRow, get_utc_now
from picket.app.ingest.idempotency import IngestPayload, find_stored_response, store_response
from picket.app.ingest.segments import FeatureWindow, SegmentChanges, SegmentKind, find_identities
from picket.app.monitoring.monitor import Monitor
from picket.app.monitoring.sensors import record_sensor_counts
from picket.app.registry.cache import ModelCache, ServedModel
from picket.app.schemas.connections import IngestResponse, LineErrorRead
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.training.behaviour.traffic import DAY
from picket.training.core.errors import LimitError
from picket.training.data.sources import Source, iter_documents
from picket.training.loading.sensor_logs import SensorStream
from picket.training.pipeline.feature_sample import SampleCutoff
from picket.training.pipeline.scoring import ModelScorer
from picket.training.pipeline.stream import (
    StreamBatch,
    is_table_batch,
    process_sensor_batch,
    process_table_batch,
)
from picket.training.sensors.zeek import ZeekFormat

MAX_BODY_BYTES = 64 * 2**20
MAX_BODY_LINES = 1_000_000
MAX_STREAMS = 10_000
MAX_STORED_BATCHES = 10_000
_NO_STREAM_ID = -1


@dataclass(frozen=True)
class PreparedBatch:
    """A processed batch, and the writes that append it to its stream."""

    batch: StreamBatch
    changes: SegmentChanges
    state: bytes
    served_model: ServedModel | None
    """The model that scored the batch."""
    encoded_sample: bytes = b""


def ingest_batch(
    database: Database,
    monitor: Monitor,
    served_model: ServedModel | None,
    body: bytes,
    *,
    sensor: str,
    batch_id: str | None = None,
    is_model_optional: bool = False,
    models: ModelCache | None = None,
    max_streams: int = MAX_STREAMS,
    max_stored_batches: int = MAX_STORED_BATCHES,
) -> IngestResponse:
    """Append a batch to the stream of a sensor and model, and leave its analysis pending.

    Args:
        served_model: With None, the batch is not scored, and joins the default model's stream.
        body: Complete lines or a capture, optionally compressed.
        batch_id: Identifies a retry of a table's records, which have no identity of their own.
        is_model_optional: Store the batch unscored if `served_model` cannot score it.
        models: Supplies the sensor's own baseline, which scores in place of an optional model.
        max_stored_batches: The number of each stream's batches whose responses are kept.
    """
    source = Source.from_bytes("the body", body)
    payload = IngestPayload(_decompress_body(source), batch_id)
    is_table = served_model is not None and is_table_batch(payload.lines, served_model.decoder)
    detects_retries = batch_id is not None or not is_table
    model_name = served_model.name if served_model else DEFAULT_MODEL
    stream_query = select(StreamRow).filter_by(sensor=sensor, model=model_name)

    def prepare_batch(session: Session, stream: StreamRow | None) -> PreparedBatch | IngestResponse:
        if (
            stream
            and detects_retries
            and (response := find_stored_response(session, stream, payload))
        ):
            return response
        if served_model and is_table:
            return _prepare_table_batch(stream, payload.lines, served_model)
        baseline = session.get(BaselineRow, stream.id) if stream else None
        served_models = [served_model] if served_model else []
        if models and is_model_optional:
            own_model = _find_own_model(session, models, stream, baseline)
            served_models += [own_model] if own_model else []
        return _prepare_sensor_batch(
            session, stream, baseline, source, served_models, is_model_optional
        )

    # This runs outside the write transaction, which on SQLite would block every other writer.
    with database.begin_read() as session:
        stream = session.scalar(stream_query)
        batch_count = stream.batches if stream else 0
        prepared = prepare_batch(session, stream)
    if isinstance(prepared, IngestResponse):
        return prepared

    with database.begin_write() as session:
        acquire_lock(session, f"stream {sensor} {model_name}")
        stream = session.scalar(stream_query)
        stream = stream or _create_stream(session, sensor, model_name, max_streams)
        if stream.batches != batch_count:
            # A concurrent batch changed the state, so process this one again under the lock.
            prepared = prepare_batch(session, stream)
            if isinstance(prepared, IngestResponse):
                return prepared
        stream.batches += 1
        stream.state, stream.updated_at = prepared.state, get_utc_now()
        if prepared.served_model and prepared.batch.scored_count:
            stream.version = prepared.served_model.version
        prepared.changes.write_changes(session, stream.id)
        _store_sample(session, stream, prepared)
        record_sensor_counts(session, stream.id, prepared.batch)
        response = _build_response(prepared.batch)
        if detects_retries:
            store_response(session, stream, payload, response, max_stored_batches)

    if prepared.served_model:
        for batch in prepared.batch.scored_batches:
            monitor.record_verdicts(prepared.served_model, batch.table, batch.verdicts)
    return response


def _decompress_body(source: Source) -> bytes:
    parts, byte_count, line_count = [], 0, 0
    for document in iter_documents(source):
        parts.append(document.stream.read(MAX_BODY_BYTES + 1 - byte_count))
        byte_count += len(parts[-1])
        line_count += parts[-1].count(b"\n")
        if byte_count > MAX_BODY_BYTES or line_count > MAX_BODY_LINES:
            raise LimitError(
                f"the batch exceeds {MAX_BODY_BYTES >> 20} MB or {MAX_BODY_LINES:,} lines; "
                "send larger input with: picket ingest PATH",
                code="batch_too_large",
            )
    return b"".join(parts)


def _find_own_model(
    session: Session, models: ModelCache, stream: StreamRow | None, baseline: BaselineRow | None
) -> ServedModel | None:
    """Return the sensor's own baseline, unless its live version is an unevaluated candidate."""
    if stream is None or baseline is None:
        return None
    if baseline.is_own_model_live or (
        is_own_model(stream, baseline) and find_live_version(session, stream, baseline)
    ):
        return models.find_model(get_own_model_name(stream.sensor))
    return None


def _prepare_table_batch(
    stream: StreamRow | None, lines: bytes, served_model: ServedModel
) -> PreparedBatch:
    scorer = ModelScorer(served_model.model, served_model.name)
    batch, changes = process_table_batch(lines, served_model.decoder, scorer), SegmentChanges()
    changes.append_rows(SegmentKind.RECORDS, batch.activity.connections)
    state = stream.state if stream else msgspec.msgpack.encode(ZeekFormat())
    return PreparedBatch(batch, changes, state, served_model)


def _prepare_sensor_batch(
    session: Session,
    stream: StreamRow | None,
    baseline: BaselineRow | None,
    source: Source,
    served_models: list[ServedModel],
    is_model_optional: bool,
) -> PreparedBatch:
    stream_id = stream.id if stream else _NO_STREAM_ID
    zeek_format = msgspec.msgpack.decode(stream.state, type=ZeekFormat) if stream else ZeekFormat()
    feature_window = FeatureWindow.from_stream(session, stream_id)
    state = SensorStream(zeek_format, feature_window.to_history())
    cutoff = SampleCutoff()
    if baseline and baseline.sampled_until is not None:
        cutoff = SampleCutoff(baseline.sampled_until // DAY, baseline.max_sample_key)
    batch = process_sensor_batch(
        source,
        state,
        partial(find_identities, session, stream_id),
        [ModelScorer(served.model, served.name) for served in served_models],
        is_model_optional=is_model_optional,
        sample_cutoff=cutoff,
    )
    changes, activity = SegmentChanges(), batch.activity
    changes.append_rows(SegmentKind.CONNECTIONS, activity.connections, batch.identities.tobytes())
    changes.append_rows(SegmentKind.EVENTS, activity.events)
    if batch.windowed_count:
        feature_window.append_history(state.history, batch.windowed_count, changes)
    return PreparedBatch(
        batch,
        changes,
        msgspec.msgpack.encode(state.zeek),
        next((served for served in served_models if served.name == batch.model_name), None),
        b"" if batch.sample is None or batch.sample.is_empty() else encode_rows(batch.sample),
    )


def _store_sample(session: Session, stream: StreamRow, prepared: PreparedBatch) -> None:
    batch, content = prepared.batch, prepared.encoded_sample
    if batch.sample is None or batch.kind is None:
        return
    record_scoring_model(session, stream, batch.model_name, batch.kind)
    if content:
        session.add(
            FeatureSampleRow(stream_id=stream.id, row_count=len(batch.sample), content=content)
        )


def _create_stream(session: Session, sensor: str, model_name: str, max_streams: int) -> StreamRow:
    if session.scalars(select(func.count(StreamRow.id))).one() >= max_streams:
        raise LimitError(
            f"cannot add sensor {sensor!r}: the limit of {max_streams:,} sensors is reached",
            code="too_many_sensors",
            limit=max_streams,
        )
    stream = StreamRow(
        sensor=sensor, model=model_name, batches=0, updated_at=get_utc_now(), state=b""
    )
    session.add(stream)
    session.flush()
    return stream


def _build_response(batch: StreamBatch) -> IngestResponse:
    return IngestResponse(
        accepted=batch.connection_count,
        scored=batch.scored_count,
        events=batch.activity.row_count - batch.connection_count,
        rejected=batch.malformed_count,
        skipped=batch.skipped_count,
        repeated=batch.repeated_count,
        errors=[LineErrorRead(line=line.line_number, cause=line.message) for line in batch.errors],
    )
