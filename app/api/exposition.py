"""Renders the server's metrics in the Prometheus text format."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from picket.app.api.health_metrics import (
    build_alert_metric,
    build_sensor_metrics,
    build_sink_metrics,
)
from picket.app.errors import UnavailableError
from picket.app.jobs.queue import count_jobs
from picket.app.monitoring.metrics import LATENCY_BUCKET_SECONDS, LatencyHistogram, MetricsSnapshot
from picket.app.monitoring.traffic import COMMAND_BLOCK_MODEL
from picket.app.registry.cache import ModelCache
from picket.app.runtime import Runtime


@dataclass(frozen=True)
class _StaticCollector:
    """Adapts a list of metrics to the collector interface of prometheus_client."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def render_metrics(runtime: Runtime) -> bytes:
    """Return all metrics, with counters summed over the processes of this server."""
    snapshots = runtime.monitor.collect_snapshots()
    metrics = [
        *_build_request_metrics(snapshots),
        *_build_verdict_metrics(snapshots),
        _build_version_metric(runtime.models),
        *_build_registry_metrics(runtime),
    ]
    return generate_latest(_StaticCollector(metrics))


def _build_request_metrics(snapshots: Sequence[MetricsSnapshot]) -> Iterator[Metric]:
    totals: Counter[tuple[str, str, str]] = Counter()
    histograms_by_route: defaultdict[tuple[str, str], list[LatencyHistogram]] = defaultdict(list)
    for snapshot in snapshots:
        for (method, route, status), histogram in snapshot.latencies:
            totals[method, route, str(status)] += sum(histogram.counts)
            histograms_by_route[method, route].append(histogram)
    requests = CounterMetricFamily(
        "picket_requests", "Completed requests.", labels=["method", "route", "status"]
    )
    for request_labels, count in sorted(totals.items()):
        requests.add_metric(request_labels, count)
    yield requests

    durations = HistogramMetricFamily(
        "picket_request_duration_seconds", "Request latency.", labels=["method", "route"]
    )
    bounds = [*(str(float(bound)) for bound in LATENCY_BUCKET_SECONDS), "+Inf"]
    for route_labels, histograms in sorted(histograms_by_route.items()):
        counts = map(sum, zip(*(histogram.counts for histogram in histograms), strict=True))
        buckets = list(zip(bounds, accumulate(counts), strict=True))
        total_seconds = sum(histogram.total_seconds for histogram in histograms)
        durations.add_metric(route_labels, buckets, total_seconds)
    yield durations


def _build_verdict_metrics(snapshots: Sequence[MetricsSnapshot]) -> Iterator[Metric]:
    totals = sum((Counter(dict(snapshot.verdict_counts)) for snapshot in snapshots), Counter())
    records = CounterMetricFamily("picket_verdicts", "Records scored.", labels=["model", "label"])
    blocks = CounterMetricFamily("picket_blocks", "Command blocks scored.", labels=["label"])
    for (model, label), count in sorted(totals.items()):
        if model == COMMAND_BLOCK_MODEL:
            blocks.add_metric([label], count)
        else:
            records.add_metric([model, label], count)
    yield from (records, blocks)


def _build_version_metric(models: ModelCache) -> Metric:
    versions = GaugeMetricFamily("picket_live_version", "The live version.", labels=["model"])
    for served_model in models.live_models.values():
        versions.add_metric([served_model.name], served_model.version)
    return versions


def _build_registry_metrics(runtime: Runtime) -> Iterator[Metric]:
    try:
        with runtime.database.begin_read() as session:
            yield build_alert_metric(session)
            yield from build_sink_metrics(session, runtime.sink_names)
            yield from build_sensor_metrics(session, runtime.settings.sensor_timeout)
            job_counts = count_jobs(session)
    except UnavailableError:
        job_counts = {}
    yield GaugeMetricFamily("picket_registry_up", "1 if the database responds.", bool(job_counts))
    jobs = GaugeMetricFamily("picket_jobs", "Jobs in the registry.", labels=["status"])
    for status, count in job_counts.items():
        jobs.add_metric([status], count)
    yield jobs
