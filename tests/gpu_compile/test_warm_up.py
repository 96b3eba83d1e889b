import pytest

from tests.gpu_compile.harness import run_in_subprocess
from tests.gpu_compile.warm_up_jobs import compile_merged

pytestmark = [pytest.mark.gpu_compile, pytest.mark.slow]


def test_the_merged_programs_copy_no_pool():
    added = run_in_subprocess(compile_merged, "h100", "9B")
    temporary, pools = added["allocate"]
    assert temporary < 1 << 20 and pools > 1 << 30
    assert sum(added["admit"]) < 1 << 20
    assert sum(added["exchange"]) < 32 << 20
