"""The audit log of changes to the registry."""

from sqlalchemy.orm import Session

from picket.app.db.tables import AuditRow


def record_audit_event(
    session: Session, *, actor: str, action: str, kind: str, subject: str | int, detail: str = ""
) -> None:
    """Record that `actor` applied `action` to `subject`, a name or id of a resource of `kind`.

    The entry commits in the same transaction as the change that it describes.
    """
    session.add(
        AuditRow(actor=actor, action=action, kind=kind, subject=str(subject), detail=detail)
    )
