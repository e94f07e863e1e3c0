"""Models of connection model versions and of their self-organising maps."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from picket.app.schemas.common import PositiveInt32, RequestBody
from picket.training.data.schema import Schema, SourceKind


class VersionRead(BaseModel):
    model: str
    version: int
    live: bool
    created_at: datetime
    created_by: str
    sha256: str = Field(description="The digest of the exported archive.")
    source: SourceKind
    classes: list[str]
    synthetic: bool = Field(description="Whether the training data was synthetic.")
    card: dict[str, Any] = Field(
        description="Parameters, seed, data digest, library versions and validation metrics."
    )


class VersionDetail(VersionRead):
    record: Schema = Field(description="The features that a record requires, in order.")


class ModelRead(BaseModel):
    name: str
    live_version: int
    versions: list[VersionRead]


class ModelList(BaseModel):
    models: list[ModelRead]


class Promotion(RequestBody):
    version: PositiveInt32
    force: bool = Field(default=False, description="Promote despite an incompatible schema change.")


class UnitRead(BaseModel):
    """One unit (node) of a self-organising map."""

    row: int
    column: int
    hits: int = Field(description="The number of distinct training rows that it matches best.")
    classes: dict[str, int] = Field(description="`hits` by class.")
    label: str | None = Field(
        description="The unit's class. Null if it has no hits or matches only trimmed outliers."
    )
    prototype: dict[str, str | float | None] = Field(description="The unit's unscaled values.")


class GridRead(BaseModel):
    side: int = Field(description="The number of units along each side of the square grid.")
    u_matrix: list[list[float]] = Field(
        description="Each unit's mean distance to its neighbours, by row and column."
    )
    units: list[UnitRead] = Field(description="In row-major order.")


class ChildGridRead(GridRead):
    parent: int = Field(description="The index in the map's `units` of the unit that was split.")


class TraceStep(BaseModel):
    presentations: int = Field(description="The cumulative number of training rows presented.")
    learning_rate: float
    radius: float = Field(description="The neighbourhood radius, in grid units.")
    mean_distance: float = Field(description="From recent rows to their best-matching units.")


class MapRead(GridRead):
    model: str
    version: int
    training: str = Field(description="The training method: dss, random or standard.")
    classes: list[str]
    quantisation_error: float = Field(description="The mean distance to the best-matching unit.")
    topographic_error: float = Field(
        description="The fraction of rows whose two nearest units are not adjacent."
    )
    trace: list[TraceStep]
    split_units: list[int] = Field(description="Indices in `units` of those with a child grid.")
    children: list[ChildGridRead] = Field(description="The child grids, if `children` is true.")
