"""What a server counts, for Prometheus. No label holds anything that a client wrote."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("openjev_requests", "Calls of /v1/systemone.", ["status"], registry=registry)
        self.seconds = Histogram("openjev_request_seconds", "Time to a 200.", buckets=SECONDS, registry=registry)
        self.queued = Gauge("openjev_queued_requests", "Requests waiting or running.", registry=registry)
        self.shared = Histogram(
            "openjev_pass_requests", "Requests that share a pass.", buckets=SIZES, registry=registry
        )
        self.tokens = Counter("openjev_tokens", "Tokens that the model has run.", registry=registry)
        self.out_of_memory = Counter("openjev_out_of_memory", "Passes that ran out of memory.", registry=registry)
