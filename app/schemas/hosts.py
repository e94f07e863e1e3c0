"""Response models of `/hosts`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from picket.app.schemas.alerts import AlertRead
from picket.app.schemas.constants import Severity


class HostRead(BaseModel):
    """A host and its involvement in alerts that are open or marked true."""

    address: str
    risk: float = Field(default=0, description="The host's share of the points of those alerts.")
    severity: Severity | None = Field(default=None, description="The highest among those alerts.")
    source_alert_count: int = 0
    target_alert_count: int = 0
    labels: list[str] = []
    last_seen: datetime | None = None


class HostList(BaseModel):
    hosts: list[HostRead] = Field(description="In descending order of `risk`.")
    total: int = Field(description="The number of hosts with alerts, regardless of `limit`.")


class PeerRead(BaseModel):
    """The connections between a host and one other address, in one direction."""

    address: str
    name: str | None = Field(description="From DNS, TLS or HTTP, for an external server.")
    direction: Literal["outgoing", "incoming"] = Field(description="Outgoing: the host connected.")
    ports: list[int] = Field(description="The most used target ports.")
    count: int
    sent_bytes: int = Field(description="Payload bytes from the host to the peer.")
    received_bytes: int
    last_seen: datetime


class ServiceRead(BaseModel):
    """A port that a host serves or uses. Only connections that got a reply are counted."""

    role: Literal["server", "client"]
    protocol: str | None
    port: int | None
    service: str | None
    count: int
    peer_count: int


class HostDetail(HostRead):
    """Everything except the alerts is computed from the activity that the sensors retain."""

    connection_count: int = 0
    first_seen: datetime | None = None
    alerts: list[AlertRead] = Field(description="Most urgent first; includes `watching` alerts.")
    peers: list[PeerRead] = Field(default=[], description="Those with the most connections.")
    peer_count: int = 0
    services: list[ServiceRead] = Field(default=[], description="Those with the most connections.")
