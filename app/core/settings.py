"""Settings, read from PICKET_* environment variables."""

from datetime import timedelta
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_data_path, user_state_path
from pydantic import BeforeValidator, Field, HttpUrl, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from picket.training.core.errors import InputError
from picket.training.data.addresses import Network


def _parse_networks(value: object) -> object:
    """Parse networks in CIDR notation, separated by commas or spaces."""
    if not isinstance(value, str):
        return value
    return [ip_network(text, strict=False) for text in value.replace(",", " ").split()]


class Settings(BaseSettings):
    """The service's configuration. docs/operations.md describes or links to each field."""

    model_config = SettingsConfigDict(env_prefix="PICKET_", env_ignore_empty=True)

    database_url: str = Field(
        default_factory=lambda: f"sqlite:///{user_data_path('picket') / 'registry.db'}", repr=False
    )
    hash_key_directory: Path = Field(default_factory=lambda: user_state_path("picket") / "keys")
    job_lease_seconds: float = Field(default=20, ge=1, le=3600)
    job_priority: Literal["idle", "low", "normal"] = "low"
    job_retention_days: float = Field(default=90, gt=0, le=36_500)
    audit_retention_days: float = Field(default=730, gt=0, le=36_500)
    dask_scheduler: str | None = None
    alert_retention_days: float = Field(default=90, gt=0, le=36_500)
    internal_networks: Annotated[
        tuple[Network, ...], NoDecode, BeforeValidator(_parse_networks)
    ] = ()
    webhook_url: HttpUrl | None = None
    webhook_secret: SecretStr | None = None
    sinks_file: Path | None = None
    console_url: HttpUrl = HttpUrl("http://127.0.0.1:8000")
    sensor_timeout_minutes: float = Field(default=30, gt=0, le=525_600)

    @property
    def sensor_timeout(self) -> timedelta:
        return timedelta(minutes=self.sensor_timeout_minutes)


def load_settings() -> Settings:
    """Read the environment. Raise `InputError` for the first invalid variable."""
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        variable = f"PICKET_{str(first_error['loc'][0]).upper()}"
        raise InputError(
            f"{variable}: {first_error['msg']}", code="invalid_setting", variable=variable
        ) from None
