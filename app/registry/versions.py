"""Version storage for connection models and user profiles.

Each name has numbered, immutable versions, of which exactly one is live.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from picket.app.db.audit import record_audit_event
from picket.app.db.database import acquire_lock
from picket.app.db.tables import ModelRow, VersionRow
from picket.app.errors import ConflictError, NotFoundError
from picket.training.core.errors import DamagedModelError

MAX_ROLLBACK_DEPTH = 100


@dataclass(frozen=True)
class VersionStore:
    """The versions of one kind of model. Every change is recorded in the audit log."""

    kind: str
    """`model` or `user`: the value of `ModelRow.kind`, also used in error messages and codes."""
    not_found_hint: str
    """Appended to the error message for an unknown name."""

    def find_model(self, session: Session, name: str) -> ModelRow | None:
        return session.scalar(select(ModelRow).filter_by(kind=self.kind, name=name))

    def get_model(self, session: Session, name: str) -> ModelRow:
        model = self.find_model(session, name)
        if model is None:
            raise self.build_not_found_error(name)
        return model

    def build_not_found_error(self, name: str) -> NotFoundError:
        return NotFoundError(
            f"no {self.kind} is named {name!r}; {self.not_found_hint}",
            code=f"{self.kind}_not_found",
            **{self.kind: name},
        )

    def get_version(self, session: Session, name: str, number: int | None = None) -> VersionRow:
        """Return version `number`, by default the live version, or raise `NotFoundError`."""
        model = self.get_model(session, name)
        number = model.live_version if number is None else number
        version = session.scalar(select(VersionRow).filter_by(model_id=model.id, number=number))
        if version is None:
            raise NotFoundError(
                f"{self.kind} {name!r} has no version {number}", code="version_not_found"
            )
        return version

    def read_archive(self, name: str, version: VersionRow) -> bytes:
        """Return the archive of `version`, after verifying its SHA-256 checksum."""
        if hashlib.sha256(version.archive).hexdigest() != version.sha256:
            raise DamagedModelError(
                f"version {version.number} of {self.kind} {name!r} is damaged: it fails its "
                "SHA-256 checksum; promote another version or restore a backup"
            )
        return version.archive

    def lock_model(self, session: Session, name: str) -> None:
        """Serialise changes to `name` until the transaction ends."""
        acquire_lock(session, f"{self.kind}/{name}")

    def add_version(
        self,
        session: Session,
        name: str,
        *,
        archive: bytes,
        summary: dict[str, Any],
        actor: str,
        action: str = "train",
    ) -> VersionRow:
        """Store the next version of `name`. Only the first version becomes live automatically."""
        self.lock_model(session, name)
        model = self.find_model(session, name) or ModelRow(
            kind=self.kind, name=name, live_version=1, last_version=0, earlier_live=[]
        )
        model.last_version += 1
        session.add(model)
        session.flush()
        version = VersionRow(
            model_id=model.id,
            number=model.last_version,
            created_by=actor,
            sha256=hashlib.sha256(archive).hexdigest(),
            summary=summary,
            archive=archive,
        )
        session.add(version)
        self._record_event(session, actor, action, name, version.number)
        session.flush()
        return version

    def promote_version(self, session: Session, name: str, number: int, *, actor: str) -> ModelRow:
        """Verify the checksum of version `number` and make it live."""
        self.lock_model(session, name)
        model = self.get_model(session, name)
        self.read_archive(name, self.get_version(session, name, number))
        if number != model.live_version:
            model.earlier_live = [*model.earlier_live, model.live_version][-MAX_ROLLBACK_DEPTH:]
            model.live_version = number
            self._record_event(session, actor, "promote", name, number)
        return model

    def roll_back_version(self, session: Session, name: str, *, actor: str) -> ModelRow:
        """Make the previously live version live again."""
        self.lock_model(session, name)
        model = self.get_model(session, name)
        live_history = list(model.earlier_live)
        # After a deletion, the last entries of the history may equal the live version.
        while live_history and live_history[-1] == model.live_version:
            live_history.pop()
        if not live_history:
            raise ConflictError(
                f"no other version of {self.kind} {name!r} was live before",
                code="no_previous_version",
            )
        self.read_archive(name, self.get_version(session, name, live_history[-1]))
        model.live_version, model.earlier_live = live_history[-1], live_history[:-1]
        self._record_event(session, actor, "rollback", name, model.live_version)
        return model

    def delete_version(self, session: Session, name: str, number: int, *, actor: str) -> None:
        """Delete version `number`, or raise `ConflictError` if it is live."""
        self.lock_model(session, name)
        model = self.get_model(session, name)
        if number == model.live_version:
            raise ConflictError(
                f"version {number} of {self.kind} {name!r} is live; promote another one first, "
                f"or delete the whole {self.kind}",
                code="version_is_live",
            )
        session.delete(self.get_version(session, name, number))
        model.earlier_live = [version for version in model.earlier_live if version != number]
        self._record_event(session, actor, "delete", name, number)

    def delete_model(self, session: Session, name: str, *, actor: str) -> None:
        self.lock_model(session, name)
        session.delete(self.get_model(session, name))
        self._record_event(session, actor, "delete", name, None)

    def _record_event(
        self, session: Session, actor: str, action: str, name: str, number: int | None
    ) -> None:
        detail = "all versions" if number is None else f"version {number}"
        record_audit_event(
            session, actor=actor, action=action, kind=self.kind, subject=name, detail=detail
        )
