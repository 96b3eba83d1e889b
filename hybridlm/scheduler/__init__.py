"""Turns sequences and the cache into one plan per step. Plain integers, no JAX."""

from hybridlm.scheduler.limits import Limits
from hybridlm.scheduler.plan import NO_PAGE, Decode, Decodes, Plan, Segment
from hybridlm.scheduler.scheduler import Scheduler
from hybridlm.scheduler.sequence import Query, Seat, Sequence

__all__ = ["NO_PAGE", "Decode", "Decodes", "Limits", "Plan", "Query", "Scheduler", "Seat", "Segment", "Sequence"]
