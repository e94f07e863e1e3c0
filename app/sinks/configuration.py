"""Builds the sinks that the server's environment and its sinks file declare."""

import tomllib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, ValidationError

from picket.app.core.settings import Settings
from picket.app.schemas.constants import NAME_PATTERN
from picket.app.sinks.base import Sink
from picket.training.core.errors import InputError
lazy from picket.app.sinks.ecs_file import EcsFileSink
lazy from picket.app.sinks.http import HttpSink, format_json_alert, format_splunk_event
lazy from picket.app.sinks.messages import AppriseSink

WEBHOOK_SINK_NAME = "webhook"

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]
MinSeverity = Literal["medium", "high"]
"""Low alerts are never open, so they are never sent."""


@dataclass(frozen=True)
class ConfiguredSink:
    name: str
    sink: Sink
    min_severity: MinSeverity = "medium"


class _SinkOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    min_severity: MinSeverity = "medium"


class _AppriseOptions(_SinkOptions):
    type: Literal["apprise"]
    url: str

    def create_sink(self, console_url: str) -> Sink:
        return AppriseSink(self.url, console_url)


class _HttpOptions(_SinkOptions):
    type: Literal["http", "splunk"]
    url: HttpUrl
    headers: dict[HeaderName, HeaderValue] = {}
    secret: str | None = Field(default=None, min_length=1)

    def create_sink(self, console_url: str) -> Sink:
        format_body = format_splunk_event if self.type == "splunk" else format_json_alert
        return HttpSink(
            str(self.url),
            partial(format_body, console_url),
            headers=self.headers,
            secret=self.secret,
        )


class _FileOptions(_SinkOptions):
    type: Literal["file"]
    path: Path

    def create_sink(self, console_url: str) -> Sink:
        if not self.path.is_absolute():
            raise ValueError(f"path must be absolute, not {self.path}")
        return EcsFileSink(self.path, console_url)


type _SinksFile = dict[
    Annotated[str, Field(pattern=NAME_PATTERN)],
    Annotated[_AppriseOptions | _HttpOptions | _FileOptions, Field(discriminator="type")],
]


def load_sinks(settings: Settings) -> list[ConfiguredSink]:
    """Return all configured sinks. Raise `InputError` if the configuration is invalid."""
    sinks = []
    if settings.webhook_url:
        if not settings.webhook_secret:
            raise InputError(
                "PICKET_WEBHOOK_URL requires PICKET_WEBHOOK_SECRET, which signs the requests",
                code="missing_webhook_secret",
            )
        secret = settings.webhook_secret.get_secret_value()
        webhook = HttpSink(str(settings.webhook_url), secret=secret)
        sinks.append(ConfiguredSink(WEBHOOK_SINK_NAME, webhook))
    if path := settings.sinks_file:
        for name, options in _read_sinks_file(path).items():
            if settings.webhook_url and name == WEBHOOK_SINK_NAME:
                raise _build_file_error(path, f"{name}: PICKET_WEBHOOK_URL uses this name")
            try:
                sink = options.create_sink(str(settings.console_url))
            except ValueError as error:
                raise _build_file_error(path, f"{name}: {error}") from None
            sinks.append(ConfiguredSink(name, sink, options.min_severity))
    return sinks


def _read_sinks_file(path: Path) -> _SinksFile:
    try:
        return TypeAdapter(_SinksFile).validate_python(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        # The error's own text quotes the input, which may be a token.
        first_error = error.errors()[0]
        name, *keys = first_error["loc"]
        location = ".".join(map(str, [name, *keys[1:]]))  # keys[0] is the sink's type.
        raise _build_file_error(path, f"{location}: {first_error['msg']}") from None
    except (OSError, ValueError) as error:
        raise _build_file_error(path, str(error)) from None


def _build_file_error(path: Path, message: str) -> InputError:
    return InputError(f"PICKET_SINKS_FILE {path}: {message}", code="invalid_sinks_file")
