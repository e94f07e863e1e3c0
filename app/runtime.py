"""The composition root: builds the database, caches and periodic tasks of a server process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from picket.app.alerts.store import delete_expired_alerts
from picket.app.auth import KeyCache
from picket.app.core.periodic import PeriodicTask, run_periodically
from picket.app.core.settings import Settings
from picket.app.db.database import Database
from picket.app.db.retention import delete_expired_history
from picket.app.ingest.analysis import StreamAnalyser
from picket.app.jobs.queue import requeue_expired_jobs
from picket.app.jobs.renewal import renew_baselines
from picket.app.monitoring.monitor import Monitor
from picket.app.profiles.cache import ProfileCache
from picket.app.registry.cache import ModelCache
lazy from picket.app.health import check_health
lazy from picket.app.sinks.configuration import load_sinks
lazy from picket.app.sinks.dispatcher import AlertDispatcher
lazy from picket.app.sinks.outbox import delete_expired_deliveries, queue_deliveries

CACHE_REFRESH_INTERVAL_SECONDS = 0.5
MAINTENANCE_INTERVAL_SECONDS = 1.0
RENEWAL_INTERVAL_SECONDS = 10
RETENTION_INTERVAL_SECONDS = 60
MAX_HEALTH_INTERVAL_SECONDS = 60
"""Also the delay of the first check, in which sensors reconnect after a server's outage."""


class Runtime:
    """The resources that the requests of one process share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.database_url)
        self.keys = KeyCache(self.database)
        self.models = ModelCache(self.database)
        self.profiles = ProfileCache(self.database)
        self.monitor = Monitor(self.database)
        self.analyser = StreamAnalyser(self.database, settings)
        self.sink_names: list[str] = []
        self._next_retention_time = 0.0

    @contextmanager
    def run_background_tasks(self) -> Iterator[None]:
        """Fill the caches and run the periodic tasks; on exit, flush and close the resources."""
        maintenance_tasks: list[PeriodicTask] = [
            self.monitor.flush,
            self.analyser.run_due_analyses,
            self._enforce_retention,
            partial(requeue_expired_jobs, self.database),
        ]
        if sinks := load_sinks(self.settings):
            self.sink_names = [sink.name for sink in sinks]
            maintenance_tasks.append(partial(queue_deliveries, self.database, sinks))
            for sink in sinks:
                maintenance_tasks.append(AlertDispatcher(self.database, sink).dispatch_alerts)
        intervals = dict.fromkeys(maintenance_tasks, MAINTENANCE_INTERVAL_SECONDS)
        intervals[partial(renew_baselines, self.database, self.settings)] = RENEWAL_INTERVAL_SECONDS
        sensor_timeout = self.settings.sensor_timeout
        health_task = partial(check_health, self.database, self.sink_names, sensor_timeout)
        intervals[health_task] = min(MAX_HEALTH_INTERVAL_SECONDS, sensor_timeout.total_seconds())
        for refresh_cache in (
            self.keys.refresh_keys,
            self.models.refresh_models,
            self.profiles.refresh_profiles,
        ):
            refresh_cache()
            intervals[refresh_cache] = CACHE_REFRESH_INTERVAL_SECONDS
        try:
            with run_periodically(intervals):
                yield
        finally:
            self.monitor.close()
            self.database.close()

    def _enforce_retention(self) -> None:
        """Delete a batch of expired alerts; once none remain, the other expired rows."""
        if time.monotonic() < self._next_retention_time:
            return
        retention = timedelta(days=self.settings.alert_retention_days)
        has_more = delete_expired_alerts(self.database, retention)
        if not has_more:
            delete_expired_history(self.database, self.settings)
            delete_expired_deliveries(self.database)
            self._next_retention_time = time.monotonic() + RETENTION_INTERVAL_SECONDS
