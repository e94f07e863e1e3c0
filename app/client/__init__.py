"""The typed HTTP client, which the command line also uses."""

from typing import Self

import httpx

from picket.app.client import resources
from picket.app.client.http import HttpSession


class Client:
    """A client for Picket's HTTP API, with one attribute for each group of routes.

    A method raises `ApiError` for an error response, and `UnavailableError` for no response.

    Args:
        url: The server's base URL, beginning with http:// or https://.
        key: The API key, sent as a bearer token.
        transport: Replaces httpx's network transport.
    """

    def __init__(
        self, url: str, key: str | None = None, *, transport: httpx.BaseTransport | None = None
    ) -> None:
        self.http = HttpSession(url, key, transport)
        self.alerts = resources.AlertsResource(self.http)
        self.connections = resources.ConnectionsResource(self.http)
        self.datasets = resources.DatasetsResource(self.http)
        self.hosts = resources.HostsResource(self.http)
        self.jobs = resources.JobsResource(self.http)
        self.keys = resources.KeysResource(self.http)
        self.models = resources.ModelsResource(self.http)
        self.monitoring = resources.MonitoringResource(self.http)
        self.rankings = resources.RankingsResource(self.http)
        self.users = resources.UsersResource(self.http)

    def close(self) -> None:
        self.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
