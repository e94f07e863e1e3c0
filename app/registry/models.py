"""Connection models in the registry: storage, descriptions and compatibility-checked promotion."""

from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from picket.app.db.tables import ModelRow, VersionRow
from picket.app.errors import ConflictError
from picket.app.registry.versions import VersionStore
from picket.app.schemas.models import ModelRead, VersionDetail, VersionRead
from picket.training.core.errors import DamagedModelError
from picket.training.core.stored import decode_stored, encode_stored
from picket.training.data.schema import Feature, Schema
lazy from picket.training.connections.model import ConnectionModel
lazy from picket.training.core.archive import pack_archive, unpack_archive

MODELS = VersionStore("model", not_found_hint="train one with: picket train connections FILE")


@dataclass(frozen=True)
class ModelInterface:
    """The properties of a version that determine which requests are valid."""

    schema: Schema
    supervised: bool


def store_model(session: Session, name: str, model: ConnectionModel, *, actor: str) -> VersionRow:
    """Store `model` as the next version of `name`."""
    return MODELS.add_version(
        session, name, archive=pack_archive(model), summary=build_summary(model), actor=actor
    )


def build_summary(model: ConnectionModel) -> dict[str, Any]:
    """Return the JSON that is stored beside the archive, so that listings need not unpack it."""
    return {
        "schema": encode_stored(model.schema),
        "supervised": model.svms is not None,
        "classes": list(model.classes),
        # The JSON round trip converts NaN and infinity to null.
        "card": msgspec.json.decode(msgspec.json.encode(encode_stored(model.card))),
    }


def unpack_model(archive: bytes) -> ConnectionModel:
    return unpack_archive(archive, ConnectionModel)


def load_model(
    session: Session, name: str, number: int | None = None
) -> tuple[VersionRow, ConnectionModel]:
    """Return the row and the unpacked model of version `number`, by default the live version."""
    version = MODELS.get_version(session, name, number)
    archive = MODELS.read_archive(name, version)
    try:
        return version, unpack_model(archive)
    except DamagedModelError as error:
        message = f"version {version.number} of model {name!r}: {error}"
        raise DamagedModelError(message, code=error.code, **error.details) from error


def list_models(session: Session) -> list[ModelRead]:
    query = select(ModelRow).filter_by(kind=MODELS.kind).order_by(ModelRow.name)
    models = session.scalars(query.options(selectinload(ModelRow.versions)))
    return list(map(describe_model, models))


def describe_model(model: ModelRow) -> ModelRead:
    versions = [_summarise_version(model, version) for version in model.versions]
    return ModelRead(name=model.name, live_version=model.live_version, versions=versions)


def describe_version(session: Session, name: str, number: int | None) -> VersionDetail:
    """Return the summary and the schema of version `number`, or of the live version if None."""
    version = MODELS.get_version(session, name, number)
    summary = _summarise_version(MODELS.get_model(session, name), version)
    return VersionDetail(**dict(summary), record=get_interface(version).schema)


def get_interface(version: VersionRow) -> ModelInterface:
    schema = decode_stored(version.summary["schema"], Schema)
    return ModelInterface(schema, version.summary["supervised"])


def promote_model(
    session: Session, name: str, number: int, *, actor: str, force: bool = False
) -> ModelRow:
    """Make version `number` live. Without `force`, a breaking change raises `ConflictError`."""
    MODELS.lock_model(session, name)
    live = get_interface(MODELS.get_version(session, name))
    candidate = get_interface(MODELS.get_version(session, name, number))
    if not force and (change := find_breaking_change(live, candidate)):
        raise ConflictError(
            f"version {number} of model {name!r} would reject requests that the live version "
            f"accepts: {change}. To promote it anyway: picket models promote {name} {number} "
            "--force",
            code="breaking_change",
        )
    return MODELS.promote_version(session, name, number, actor=actor)


def find_breaking_change(live: ModelInterface, candidate: ModelInterface) -> str | None:
    """Describe why `candidate` could reject or misread a request that `live` accepts, if so."""
    old, new = live.schema, candidate.schema
    if old.source != new.source:
        return f"it requires {new.source} records, not {old.source}"
    if live.supervised and not candidate.supervised:
        return "it has no SVMs, so detector=svm would fail"
    old_features = dict(zip(old.names, old.features, strict=True))
    if added_names := [name for name in new.names if name not in old_features]:
        return f"it also requires {', '.join(added_names)}"
    narrowed_names = [
        feature.name
        for feature in new.features
        if _is_narrower(feature, old_features[feature.name])
    ]
    if narrowed_names:
        return f"it accepts fewer values of {', '.join(narrowed_names)}"
    if not _get_array_layouts(old) <= _get_array_layouts(new):
        return "records sent as arrays would require different columns"
    return None


def _is_narrower(new: Feature, old: Feature) -> bool:
    return (
        new.kind != old.kind
        or (old.optional and not new.optional)
        or (new.minimum is not None and (old.minimum is None or new.minimum > old.minimum))
        or (new.maximum is not None and (old.maximum is None or new.maximum < old.maximum))
    )


def _get_array_layouts(schema: Schema) -> set[tuple[str, ...]]:
    """Return the column orders in which a record may be sent as an array."""
    return {schema.names, schema.columns or schema.names}


def _summarise_version(model: ModelRow, version: VersionRow) -> VersionRead:
    return VersionRead(
        model=model.name,
        version=version.number,
        live=version.number == model.live_version,
        created_at=version.created_at,
        created_by=version.created_by,
        sha256=version.sha256,
        source=version.summary["schema"]["source"],
        classes=version.summary["classes"],
        synthetic=version.summary["card"]["synthetic"],
        card=version.summary["card"],
    )
