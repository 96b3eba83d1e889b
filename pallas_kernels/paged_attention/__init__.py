"""Causal attention over pools of one-token pages, with grouped heads."""

from pallas_kernels.paged_attention.api import attend_shared, decode, prefill
from pallas_kernels.paged_attention.shared import Group, Prefix, SharedTable, build_shared_table
from pallas_kernels.paged_attention.table import QueryRun, QueryTable, build_query_table

__all__ = [
    "Group",
    "Prefix",
    "QueryRun",
    "QueryTable",
    "SharedTable",
    "attend_shared",
    "build_query_table",
    "build_shared_table",
    "decode",
    "prefill",
]
