"""Routes for the renewal of sensors' models."""

from typing import Annotated

from fastapi import APIRouter, Path

from picket.app.api.dependencies import AdminCaller, DatabaseDep, ReadCaller
from picket.app.baselines import state
from picket.app.schemas.baselines import BaselineList, BaselineRead, RenewalUpdate
from picket.app.schemas.constants import NAME_PATTERN

SensorInPath = Annotated[str, Path(pattern=NAME_PATTERN, examples=["office"])]

router = APIRouter(tags=["Models"])


@router.get("/baselines")
def list_baselines(caller: ReadCaller, database: DatabaseDep) -> BaselineList:
    """List each sensor's model, its renewal status and the latest decision."""
    with database.begin_read() as session:
        return BaselineList(baselines=state.list_baselines(session))


@router.patch("/baselines/{sensor}")
def set_renewal(
    sensor: SensorInPath, payload: RenewalUpdate, caller: AdminCaller, database: DatabaseDep
) -> BaselineRead:
    """Enable or disable the daily renewal of the model that scores a sensor."""
    with database.begin_write() as session:
        return state.set_renewal(session, sensor, payload, actor=caller.name)
