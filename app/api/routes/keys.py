"""Routes for API keys."""

from fastapi import APIRouter

from picket.app import auth
from picket.app.api.dependencies import AdminCaller, DatabaseDep, KeyCacheDep, NameInPath
from picket.app.schemas.access import Caller
from picket.app.schemas.keys import KeyCreate, KeyCreated, KeyList, KeyRead

router = APIRouter(prefix="/keys", tags=["Keys"])


@router.post("", status_code=201)
def create_key(payload: KeyCreate, caller: AdminCaller, database: DatabaseDep) -> KeyCreated:
    new_caller = Caller(payload.name, payload.scope, tuple(payload.sensors), tuple(payload.users))
    with database.begin_write() as session:
        key = auth.create_key(session, new_caller, actor=caller.name)
    return KeyCreated(name=payload.name, key=key)


@router.get("")
def list_keys(caller: AdminCaller, database: DatabaseDep) -> KeyList:
    with database.begin_read() as session:
        return KeyList(keys=[KeyRead.model_validate(row) for row in auth.list_keys(session)])


@router.delete("/{name}", status_code=204)
def revoke_key(
    name: NameInPath, caller: AdminCaller, database: DatabaseDep, keys: KeyCacheDep
) -> None:
    """Revoke a key. Every server rejects it within two seconds."""
    with database.begin_write() as session:
        auth.revoke_key(session, name, actor=caller.name)
    keys.refresh_keys()
