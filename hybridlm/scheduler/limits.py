"""The scheduler's numbers: the sizes that it agrees on with the runner, and the totals of the work that it plans."""

from dataclasses import dataclass, field

from hybridlm.cache.host_tier import HostBudget


@dataclass(frozen=True, slots=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    num_snapshot_slots: int
    reserves_boundaries: bool = field(default=False, repr=False)
    snapshot_interval: int = field(default=0, repr=False)
    ring_length: int = field(default=0, repr=False)
    """0 without ReplaySSM."""
    host: HostBudget = field(default=HostBudget(), repr=False)
    embedding_rows: int = field(default=0, repr=False)
    """Image tokens whose embeddings the device holds: at least max_model_len, or 0 with no vision tower."""
    stateless: bool = field(default=False, repr=False)
    """The model has no recurrent layer. Its slots are empty, and it needs no snapshot to resume."""
    room_to_compile: bool = field(default=True, repr=False)
    """The device has memory for a compilation beside a running step."""
    max_drafts: int = field(default=0, repr=False)
    """For one sequence in one step. 0 without speculation."""
    max_run_tokens: int = field(default=0, repr=False)
    """The most tokens in a step that verifies drafts."""
    kv_cache_dtype: str = field(default="auto", repr=False)

    @property
    def num_ring_rows(self) -> int:
        """A step that verifies drafts flushes a ring while it fills another, so a sequence then has two."""
        return self.max_num_seqs * (2 if self.max_drafts else 1)

    @property
    def num_running_slots(self) -> int:
        """Each sequence's own slot, and the one reserved for its last stable boundary."""
        return self.max_num_seqs * (1 + self.reserves_boundaries)

    @property
    def num_slots(self) -> int:
        """With the zero slot."""
        return 1 + self.num_running_slots + self.num_snapshot_slots

    @property
    def max_new_snapshots(self) -> int:
        """Per step, reserved ones aside. It bounds the step's tables: one prompt's markers, and a fork per sequence."""
        return min(self.num_snapshot_slots, self.max_num_seqs + 32)

    @property
    def max_slots_written(self) -> int:
        return self.num_running_slots + self.max_new_snapshots

    @property
    def max_segments(self) -> int:
        """A segment ends where a slot is written for good, or at a fork."""
        return self.max_slots_written + self.max_num_seqs


@dataclass
class Counters:
    steps: int = 0
    prefill_tokens: int = 0
    images_encoded: int = 0
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0
    host_loads: int = 0
    reuse_lost_tokens: int = 0
    preemptions: int = 0
    snapshots_skipped: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
