"""Causal attention over pools of one-token pages, with grouped heads."""

from pallas_kernels.paged_attention.api import decode, prefill
from pallas_kernels.paged_attention.table import QueryRun, QueryTable, build_query_table

__all__ = ["QueryRun", "QueryTable", "build_query_table", "decode", "prefill"]
