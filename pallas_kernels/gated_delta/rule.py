"""The gated delta rule, as the shared code takes it."""

from pallas_kernels.checks import check_groups, check_head_size
from pallas_kernels.gated_delta import pallas_scan, xla
from pallas_kernels.recurrent.rule import Rule


def _check_sizes(key_heads: int, value_heads: int, key_size: int, value_size: int) -> None:
    check_head_size("key head size", key_size)
    check_head_size("value head size", value_size)
    check_groups("value heads", value_heads, "key heads", key_heads)


RULE = Rule(
    name="gated_delta",
    corrects=True,
    operands=("q", "k", "v", "log_gate", "beta"),
    check_sizes=_check_sizes,
    xla_chunk=xla.chunk,
    pallas_scan=pallas_scan.scan,
)
