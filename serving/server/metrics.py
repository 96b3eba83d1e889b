"""Prometheus metrics. Those that vLLM has too bear its names, so that its dashboards work."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hybridlm import Stats
from hybridlm.engine import Delta, MissReason, Request
from serving.server.request_log import num_prompt_tokens

_SECONDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))
_COUNTERS = (
    ("vllm:generation_tokens", "generated_tokens", "Tokens in answers."),
    ("vllm:prefix_cache_hits", "cached_tokens", "Prompt tokens that were not computed for their request."),
    ("vllm:num_preemptions", "preemptions", "Times that a running sequence went back to the queue."),
    ("vllm:spec_decode_num_draft_tokens", "draft_tokens", "Drafts that were verified."),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_draft_tokens", "Drafts that were right."),
    ("hybridlm:prefill_tokens", "prefill_tokens", "Tokens prefilled, with recomputation."),
    ("hybridlm:reuse_lost_tokens", "reuse_lost_tokens", "Tokens computed again as pages matched but no state did."),
    ("hybridlm:snapshots_skipped", "snapshots_skipped", "Checkpoints that got no slot."),
    ("hybridlm:host_loads", "host_loads", "Snapshots loaded from the host."),
    ("hybridlm:images_encoded", "images_encoded", "Passes of the vision tower."),
    ("hybridlm:steps", "steps", "Forward passes."),
    ("hybridlm:compilations", "compilations", "Programs compiled, or read from the compilation cache."),
)
_GAUGES = (
    ("vllm:num_requests_running", "running_sequences", "Sequences that run."),
    ("vllm:num_requests_waiting", "waiting_sequences", "Sequences in the queue."),
    ("hybridlm:kv_tokens_used", "kv_tokens_used", "Pages in use or cached."),
    ("hybridlm:kv_cache_tokens", "kv_cache_tokens", "Pages in the pool."),
    ("hybridlm:snapshot_slots_used", "snapshot_slots_used", "Snapshots cached on the device."),
    ("hybridlm:num_snapshot_slots", "num_snapshot_slots", "Room for snapshots on the device."),
    ("hybridlm:host_bytes_used", "host_bytes_used", "Bytes in the host tier."),
    ("hybridlm:weight_bytes", "weight_bytes", "Bytes that the weights take on all devices."),
)


@dataclass
class _Timing:
    num_unfinished: int
    last_token_at: dict[int, float]


class RequestMetrics:
    """What the server measures as requests pass."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS).labels(model)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=registry)

        self.first_token = seconds("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = seconds("vllm:inter_token_latency_seconds", "Between two tokens of a completion.")
        self.queue_time = seconds("vllm:request_queue_time_seconds", "From a request's arrival to its first step.")
        self.total_time = seconds("vllm:e2e_request_latency_seconds", "From a request's arrival to its end.")
        self.finished = counter("vllm:request_success", "Completions and scoring calls that ended.", "finished_reason")
        self.refused = counter("hybridlm:calls_refused", "Calls that were answered with an error.", "code")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.").labels(model)
        self.queried_tokens = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.").labels(model)
        self._misses = counter("hybridlm:prefix_misses", "Requests by why their hit was no longer.", "reason")
        for reason in get_args(MissReason.__value__):  # or `rate` would overlook the first miss of each kind
            self._misses.labels(model, reason)
        self._open: dict[Request, _Timing] = {}

    def observe(self, deltas: list[Delta]) -> None:
        now = time.monotonic()
        for delta in deltas:
            request, count = delta.request, len(delta.token_ids)
            if (timing := self._open.get(request)) is None:
                timing = self._open[request] = _Timing(request.params.n, {})
                if (scheduled := request.metrics.first_scheduled_time) is not None:
                    self.queue_time.observe(scheduled - request.metrics.arrival_time)
                if request.candidates is not None and request.has_results:  # only then do its cached tokens count
                    self._count_prompt(request)
            if count and not timing.last_token_at:
                self.first_token.observe(now - request.arrived_at)
                self._count_prompt(request)
            if count:  # tokens that come together share the time since the token before them
                for _ in range(count - (delta.index not in timing.last_token_at)):
                    self.between_tokens.observe((now - timing.last_token_at.get(delta.index, now)) / count)
                timing.last_token_at[delta.index] = now
            if delta.finish_reason is not None:
                self.count_ends(delta.finish_reason)
                timing.num_unfinished -= 1
                if not timing.num_unfinished:
                    self.total_time.observe(now - request.arrived_at)
                    if reason := request.metrics.miss_reason:
                        self._misses.labels(self.model, reason).inc()
                    del self._open[request]

    def count_ends(self, reason: str, count: int = 1) -> None:
        self.finished.labels(self.model, reason).inc(count)

    def count_refusal(self, code: str) -> None:
        self.refused.labels(self.model, code).inc()

    def _count_prompt(self, request: Request) -> None:
        self.prompt_tokens.inc(num_prompt_tokens(request))
        self.queried_tokens.inc(len(request.prompt.token_ids))


class EngineMetrics(Collector):
    """The engine's own statistics, read at each scrape. There are none until it has started."""

    def __init__(self, model: str, read_stats: Callable[[], Stats | None]) -> None:
        self._model = model
        self._read_stats = read_stats

    def collect(self) -> Iterator[Metric]:
        if (stats := self._read_stats()) is None:
            return
        for family, rows in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, field, meaning in rows:
                metric = family(name, meaning, labels=["model_name"])
                metric.add_metric([self._model], getattr(stats, field))
                yield metric
        usage = GaugeMetricFamily(
            "vllm:kv_cache_usage_perc", "Share of the pages that running sequences hold.", labels=["model_name"]
        )
        usage.add_metric([self._model], stats.kv_tokens_running / stats.kv_cache_tokens)
        yield usage
        hits = CounterMetricFamily(
            "hybridlm:snapshot_hit_tokens", "Tokens skipped through a snapshot.", labels=["model_name", "tier"]
        )
        hits.add_metric([self._model, "device"], stats.device_hit_tokens)
        hits.add_metric([self._model, "host"], stats.host_hit_tokens)
        yield hits
