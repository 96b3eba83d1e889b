"""SSD, as the shared code takes it: the gated delta rule with q = c, k = b, v = x, beta = dt and no correction."""

from pallas_kernels.checks import check_groups, check_head_size
from pallas_kernels.recurrent.checks import check_columns
from pallas_kernels.recurrent.rule import Rule
from pallas_kernels.ssd import pallas_scan, xla


def _check_sizes(groups: int, heads: int, state_size: int, head_size: int) -> None:
    check_head_size("state size", state_size)
    check_columns("head size", head_size)
    check_groups("heads", heads, "groups", groups)


RULE = Rule(
    name="ssd",
    corrects=False,
    operands=("c", "b", "x", "log_gate", "dt"),
    check_sizes=_check_sizes,
    xla_chunk=xla.chunk,
    pallas_scan=pallas_scan.scan,
)
