"""The in-process cache of connection models, which lets scoring avoid the database."""

import logging
import threading

import msgspec
from sqlalchemy import select

from picket.app.db.database import Database
from picket.app.db.tables import ModelRow, VersionRow
from picket.app.errors import NotFoundError
from picket.app.registry.models import MODELS, load_model
from picket.training.core.errors import DamagedModelError
lazy from picket.app.schemas.results import build_results
lazy from picket.training.connections.model import ConnectionModel
lazy from picket.training.tabular.records import RecordDecoder

logger = logging.getLogger("app.registry.live")

MAX_PINNED_VERSIONS = 8
"""The number of non-live versions that remain cached after a request by version number."""

type VersionKey = tuple[str, int]
"""A model's name and a version number."""


class ServedModel:
    """A loaded model version, with the decoder for request bodies in its schema."""

    def __init__(self, name: str, version: int, sha256: str, model: ConnectionModel) -> None:
        self.name = name
        self.version = version
        self.sha256 = sha256
        self.model = model
        self.decoder = RecordDecoder(model.schema)


class ModelCache:
    """Loaded model versions. Reads need no lock: the dictionaries are replaced, never mutated."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._update_lock = threading.Lock()
        self._versions: dict[VersionKey, ServedModel] = {}
        self._damaged_versions: set[tuple[VersionKey, str]] = set()
        self.live_models: dict[str, ServedModel] = {}

    def get_cached_model(self, name: str, version: int | None = None) -> ServedModel | None:
        """Return `version` (by default the live one) if it is cached. Never blocks."""
        if version is None:
            return self.live_models.get(name)
        return self._versions.get((name, version))

    def get_model(self, name: str, version: int | None = None) -> ServedModel:
        """Return `version` (by default the live one), loading it on a cache miss."""
        if served := self.get_cached_model(name, version):
            return served
        served = self._load_version(name, version)
        with self._update_lock:
            self._replace_versions(self._versions | {(name, served.version): served})
        return served

    def find_model(self, name: str) -> ServedModel | None:
        """Return the live version, or None if no model has this name."""
        try:
            return self.get_model(name)
        except NotFoundError:
            return None

    def refresh_models(self) -> None:
        """Load newly promoted versions and evict deleted ones."""
        columns = ModelRow.name, VersionRow.number, VersionRow.sha256, ModelRow.live_version
        query = select(*columns).join(VersionRow).where(ModelRow.kind == MODELS.kind)
        with self._update_lock:
            with self._database.begin_read() as session:
                rows = session.execute(query).all()
            checksums = {(name, number): sha256 for name, number, sha256, _ in rows}
            versions = {
                key: served
                for key, served in self._versions.items()
                if checksums.get(key) == served.sha256
            }
            live_models = {}
            for key in {(row.name, row.live_version) for row in rows}:
                if served := versions.get(key) or self._warm_up_version(key, checksums[key]):
                    live_models[served.name] = versions[key] = served
            self.live_models = live_models
            self._replace_versions(versions)

    def _replace_versions(self, versions: dict[VersionKey, ServedModel]) -> None:
        """Cache `versions`, evicting the oldest non-live ones beyond `MAX_PINNED_VERSIONS`."""
        live_keys = {(served.name, served.version) for served in self.live_models.values()}
        evicted_keys = [key for key in versions if key not in live_keys][:-MAX_PINNED_VERSIONS]
        self._versions = {key: versions[key] for key in versions if key not in evicted_keys}

    def _warm_up_version(self, key: VersionKey, sha256: str) -> ServedModel | None:
        """Load a version and score one record, so that no request waits for a kernel to load.

        A damaged version is logged once and returns None.
        """
        if (key, sha256) in self._damaged_versions:
            return None
        try:
            served = self._load_version(*key)
        except DamagedModelError as error:
            self._damaged_versions.add((key, sha256))
            logger.error("%s", error)
            return None
        table = served.decoder.decode_json(msgspec.json.encode(served.model.example_record))
        verdicts = served.model.score_table(table)
        build_results(verdicts, served.model.explain_verdicts(table, verdicts))
        return served

    def _load_version(self, name: str, version: int | None) -> ServedModel:
        with self._database.begin_read() as session:
            row, model = load_model(session, name, version)
        return ServedModel(name, row.number, row.sha256, model)
