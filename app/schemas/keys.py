"""Request and response models of API keys."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from picket.app.schemas.access import Scope
from picket.app.schemas.common import NO_NUL_PATTERN, Name, OrmModel, RequestBody


class KeyCreate(RequestBody):
    name: Name
    scope: Scope
    sensors: list[Name] = Field(default=[], description="Restricts an ingest key to these sensors.")
    users: list[Annotated[str, Field(min_length=1, max_length=256, pattern=NO_NUL_PATTERN)]] = (
        Field(
            default=[], description="Restricts an ingest key to these users; * and ? are wildcards."
        )
    )

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"name": "default", "scope": "read"}]}
    )


class KeyCreated(BaseModel):
    name: str
    key: str = Field(description="The secret key. It cannot be retrieved again.")


class KeyRead(OrmModel):
    name: str
    scope: Scope
    sensors: list[str]
    users: list[str]
    created_at: datetime


class KeyList(BaseModel):
    keys: list[KeyRead]
