"""The server's Prometheus metrics."""

from collections.abc import Iterator
from functools import partial

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from evolens.runtime.drift_monitor import DriftMonitor
from evolens.runtime.examination import Examination
from evolens.runtime.inspector import Inspector
from evolens.runtime.printing import get_outcome


class ServerMetrics(Collector):
    """Counters that outlast a reload, and the state of the current model. Thread-safe."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector, self._drift_monitor = inspector, DriftMonitor(inspector)
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        create_counter = partial(prometheus.Counter, namespace="evolens", registry=self._registry)
        self._classes = create_counter("frames", "Frames, by class.", ["label"])
        self._outcomes = create_counter("verdicts", "Frames, by verdict.", ["verdict"])
        self.errors = create_counter("refused", "Refused requests.", ["status"])
        description = "From the end of an upload to its response."
        self.latency = prometheus.Histogram(
            "evolens_latency_seconds", description, registry=self._registry
        )

    def record_frame(self, examination: Examination) -> None:
        """Count a classified frame, and check it for drift."""
        self._classes.labels(examination.verdict.label).inc()
        self._outcomes.labels(get_outcome(examination.verdict)).inc()
        self._drift_monitor.observe(examination)

    def encode_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        # A series that starts at 1 hides its first event from `rate`.
        for label in self._inspector.card.classes:
            self._classes.labels(label)
        for outcome in ("pass", "reject", "unfamiliar"):
            self._outcomes.labels(outcome)
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("evolens_model", "The model file.", {"id": self._inspector.model})
        reloads = CounterMetricFamily("evolens_reloads", "Model reloads.", labels=["result"])
        for result, count in self._inspector.reload_counts.items():
            reloads.add_metric([result], count)
        drift = GaugeMetricFamily(
            "evolens_drift", "1 while outside validation's range.", labels=["statistic"]
        )
        medians = GaugeMetricFamily(
            "evolens_recent_median", "The median of the recent frames.", labels=["statistic"]
        )
        for statistic, (is_drifting, median) in self._drift_monitor.get_statuses().items():
            drift.add_metric([statistic], is_drifting)
            medians.add_metric([statistic], median)
        yield from (reloads, drift, medians)
