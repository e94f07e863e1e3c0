"""Request and response schemas for the renewal state of sensors' baselines."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from picket.app.schemas.common import Name, RequestBody

BaselineStatus = Literal["collecting", "training", "shadow", "live", "frozen"]


class BaselineRead(BaseModel):
    sensor: str
    model: str = Field(description="The model that scores the sensor, or that will be trained.")
    status: BaselineStatus = Field(description="`frozen` if the model is not renewed.")
    live_version: int | None = Field(description="Null while no model scores the sensor.")
    candidate_version: int | None = Field(description="The version in shadow evaluation.")
    sample_row_count: int
    job_id: int | None = Field(description="The latest training job.")
    last_decision: str | None = Field(description="The latest promotion or rejection, and why.")


class BaselineList(BaseModel):
    baselines: list[BaselineRead]


class RenewalUpdate(RequestBody):
    enabled: bool = Field(description="Whether to renew the model from this sensor's traffic.")
    model: Name | None = Field(
        default=None, description="Required if several models score the sensor."
    )

    model_config = ConfigDict(json_schema_extra={"examples": [{"enabled": True}]})
