"""The engines that the measures share, all on random weights. Each starts at its first use."""

import time
from argparse import Namespace
from functools import cached_property
from typing import Any, NamedTuple

import jax

from benchmarks.common import check_agreement, greedy, random_tokens
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import answer_tokens
from benchmarks.gpu.models import model_folder, narrow_options
from hybridlm import LLM, RequestOutput
from hybridlm.loading.model_files import ModelFiles
from hybridlm.models.decoder import Decoder

_DTYPE = "bfloat16"
_SHORT_LAYERS = 4
"""Three recurrent layers and one of attention: every kernel at its real shape, for an eighth of the compiling."""
_DRAFTS = 4
_CACHE_HIT = "/jax/compilation_cache/cache_hits"


class Start(NamedTuple):
    llm: LLM
    seconds: float
    """Until the first answer."""
    programs: int
    """That it had to wait for."""
    cache_hits: int


class Engines:
    def __init__(self, bench: Bench, shape: str, step_tokens: int | None) -> None:
        self._bench, self._shape, self.shape = bench, shape, "toy" if bench.is_toy else shape
        self.step_tokens = step_tokens or bench.step_tokens
        # Smaller steps would take so many to start the last row that the first had outgrown the pool.
        self.step_context = min(bench.step_context, self.step_tokens // 8)
        self.drafted_answer = bench.drafted_tokens + 4 * (_DRAFTS + 1)  # with room for whole runs to the end
        self._singles: dict[str | None, LLM] = {}

    @cached_property
    def default(self) -> Start:
        return _start_default(self._bench, self._shape)

    @cached_property
    def default_sized(self) -> LLM:
        """It runs its largest step at once, which a default engine does only when that has been compiled."""
        return open_default(self._bench, self._shape, enforce_eager=True)

    @cached_property
    def plain(self) -> LLM:
        return self._open(None, **self.plain_options)

    @cached_property
    def without_replay(self) -> LLM:
        return self._open(None, **self.replay_options(replay=False))

    @cached_property
    def replay(self) -> LLM:
        return self._open(None, **self.replay_options(replay=True))

    @cached_property
    def drafting(self) -> LLM:
        return self._open(None, **self.drafting_options)

    @cached_property
    def short(self) -> LLM:
        return self._open(_SHORT_LAYERS, **self._short_options, host_cache_bytes=self._bench.host_bytes)

    @cached_property
    def short_xla(self) -> LLM:
        return self._open(_SHORT_LAYERS, **self._short_options, kernel_backend="xla")

    def single(self, weights: str | None) -> LLM:
        """For one request at a time, with one of NARROW_WEIGHTS or wide ones."""
        if weights not in self._singles:
            self._singles[weights] = self._open(None, **self.single_options | narrow_options(weights))
        return self._singles[weights]

    @cached_property
    def shapes(self) -> Decoder:
        """Of the whole model, with no weights."""
        with model_folder(self._shape, toy=self._bench.is_toy) as folder:
            return Decoder(ModelFiles(folder, None).config, _DTYPE)

    @property
    def plain_options(self) -> dict[str, Any]:
        """Pages for the full batch at its context, for the rows on one prefix, and for the prompts of `sharing`."""
        bench, (shared, suffixes, suffix_tokens) = self._bench, self._bench.fan_out
        answer = answer_tokens(bench, self.step_tokens, bench.batch, self.step_context)
        _, prefix, own = bench.shared_prefix
        context = max(self.step_context, own, self.step_tokens // bench.batch) + answer
        longest = max(max(prefix, shared + suffix_tokens) + context, self.step_context + self.drafted_answer)
        return self._whole_options(longest, longest + max(suffixes * (shared + suffix_tokens), bench.batch * context))

    @property
    def drafting_options(self) -> dict[str, Any]:
        """It has a row for each token of its steps, and so the arrays of a default engine's steps."""
        batch, longest = max(self._bench.drafted_batches), self.step_context + self.drafted_answer
        config = {"method": "mtp", "num_speculative_tokens": _DRAFTS}
        own = {"max_num_seqs": batch * (_DRAFTS + 1), "speculative_config": config}
        return self._whole_options(longest, (batch + 1) * longest) | own

    @property
    def single_options(self) -> dict[str, Any]:
        """Several such engines are on the card at once. Each has room for a prompt that fills a step."""
        longest = self.step_tokens + answer_tokens(self._bench, self.step_tokens, 1, self.step_context)
        return self._whole_options(longest, longest) | {"max_num_seqs": 1}

    def replay_options(self, *, replay: bool) -> dict[str, Any]:
        """Two such engines are on the card at once, so they have pages only for short rows."""
        bench = self._bench
        longest = self.step_tokens // bench.batch + 2 * bench.ring_length + 4
        ring = {"enable_linear_replayssm": replay, "linear_replayssm_cache_len": bench.ring_length}
        return self._whole_options(longest, bench.batch * longest) | ring

    def _whole_options(self, longest: int, pages: int) -> dict[str, Any]:
        return {
            "max_model_len": longest,
            "max_num_seqs": self._bench.batch,
            "kv_cache_tokens": pages,
            "num_snapshot_slots": 4,
            "mamba_save_last_snapshot": False,  # it would double the slots
            "limit_mm_per_prompt": {"image": 0},
        }

    @property
    def _short_options(self) -> dict[str, Any]:
        """One long prompt fills the pools, which pushes the one before it to the host."""
        tokens = self._bench.short_tokens
        snapshots = {"num_snapshot_slots": 1, "mamba_state_cache_interval": 0}
        return {"max_model_len": tokens, "kv_cache_tokens": tokens, "max_num_seqs": 4, **snapshots}

    def _open(self, layers: int | None, **options: Any) -> LLM:
        """It compiles only the few programs that are run."""
        usual = {"kernel_backend": "pallas", "max_num_batched_tokens": self.step_tokens}
        with model_folder(self._shape, toy=self._bench.is_toy, layers=layers) as folder:
            return LLM(folder, load_format="dummy", dtype=_DTYPE, enforce_eager=True, **usual | options)


def open_default(bench: Bench, shape: str, *, enforce_eager: bool = False) -> LLM:
    """As a user would start it, but for the random weights."""
    with model_folder(shape, toy=bench.is_toy) as folder:
        return LLM(folder, load_format="dummy", enforce_eager=enforce_eager)


def _start_default(bench: Bench, shape: str) -> Start:
    events: list[str] = []

    def listen(event: str, **_: str | int) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        began, llm = time.perf_counter(), open_default(bench, shape)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    programs = llm.stats().compilations  # the others compile in the background, and no answer waits for them
    llm.generate({"prompt_token_ids": random_tokens(24)}, greedy(2), use_tqdm=False)
    return Start(llm, time.perf_counter() - began, programs, events.count(_CACHE_HIT))


def require_same_answers(first: list[RequestOutput], second: list[RequestOutput]) -> None:
    try:
        check_agreement(first, second, Namespace(dtype=_DTYPE))
    except SystemExit as refusal:
        raise Disagreement(str(refusal)) from None
