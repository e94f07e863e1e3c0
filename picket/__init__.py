"""Picket's public Python API. Each name is imported on first use, so `import picket` is fast."""

lazy from picket.app.client import Client
lazy from picket.app.errors import ApiError
lazy from picket.app.schemas.jobs import Evaluate, Rank, TrainCommands, TrainConnections
lazy from picket.training.core.errors import PicketError
lazy from picket.training.loading.sensor_data import read_connections

__all__ = [
    "ApiError",
    "Client",
    "Evaluate",
    "PicketError",
    "Rank",
    "TrainCommands",
    "TrainConnections",
    "read_connections",
]
