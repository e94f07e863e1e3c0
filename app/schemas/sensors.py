"""Response models of sensor health."""

from datetime import datetime

from pydantic import BaseModel, Field


class SensorRead(BaseModel):
    """One sensor and model. Rates, fractions and counts cover the last 24 hours."""

    name: str
    model: str | None = Field(description="Null if no model has scored the sensor's traffic.")
    last_seen: datetime = Field(description="When the server received the latest batch.")
    is_silent: bool = Field(description="Whether the sensor has stopped sending batches.")
    connection_count: int
    connections_per_minute: float
    gap_count: int = Field(description="The number of lost parts of logs that the sensor reported.")
    flagged_fraction: float | None = Field(description="Of scored connections; null if none.")
    false_alarm_budget: float | None = Field(description="Of the model's live version.")


class SensorList(BaseModel):
    sensors: list[SensorRead]
