"""The route that reports each sensor's health."""

from fastapi import APIRouter

from picket.app.api.dependencies import DatabaseDep, ReadCaller, SettingsDep
from picket.app.monitoring import sensors
from picket.app.schemas.sensors import SensorList

router = APIRouter(tags=["Monitoring"])


@router.get("/sensors")
def list_sensors(caller: ReadCaller, database: DatabaseDep, settings: SettingsDep) -> SensorList:
    """List each sensor's latest batch, and its rate, gaps and flagged fraction over 24 hours."""
    with database.begin_read() as session:
        return SensorList(sensors=sensors.list_sensors(session, settings.sensor_timeout))
