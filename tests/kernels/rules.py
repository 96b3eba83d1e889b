"""The recurrences, for the tests that hold both to one contract."""

from types import ModuleType
from typing import NamedTuple

import pytest

from pallas_kernels import gated_delta, ssd
from pallas_kernels.gated_delta import reference as gated_delta_reference
from pallas_kernels.gated_delta import replay as gated_delta_replay
from pallas_kernels.ssd import reference as ssd_reference


class Modules(NamedTuple):
    api: ModuleType
    replay: ModuleType
    reference: ModuleType


RULES = {
    "gated_delta": Modules(gated_delta, gated_delta_replay, gated_delta_reference),
    "ssd": Modules(ssd, ssd.replay, ssd_reference),
}
both_rules = pytest.mark.parametrize("rule", RULES)
