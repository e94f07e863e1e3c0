"""Field types and base classes shared by the request and response models."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from picket.app.schemas.constants import MAX_INT32, NAME_PATTERN

NO_NUL_PATTERN = r"^[^\x00]*$"
"""PostgreSQL's text type cannot store a NUL character."""

Name = Annotated[str, Field(pattern=NAME_PATTERN, examples=["default"])]
PositiveInt32 = Annotated[int, Field(ge=1, le=MAX_INT32, examples=[1])]
OptionalVersion = Annotated[
    PositiveInt32 | None, Field(description="The version number. Default: the live version.")
]
PromoteFlag = Annotated[
    bool, Field(description="Make the new version live. A first version is always made live.")
]


class RequestBody(BaseModel):
    """Rejects unknown fields, so that a misspelt field cannot silently take its default."""

    model_config = ConfigDict(extra="forbid")


class OrmModel(BaseModel):
    """A response model that can be built from the attributes of a database row."""

    model_config = ConfigDict(from_attributes=True)
