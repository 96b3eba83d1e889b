"""What the tests on Ray share."""

from contextlib import suppress

import psutil
import pytest


def descendants(process=None):
    """Those that are alive, each with its command line."""
    found = {}
    for child in (process or psutil.Process()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if command := " ".join(child.cmdline()):
                found[child] = command
    return found


def assert_same_answers(rows, expected, scores=()):
    """A confidence's last digit depends on what else was in the engine's step."""

    def read(row):
        numbers = [name for name in row if name in scores or name.endswith("_confidence")]
        return row | {name: float(row[name]) for name in numbers if row[name]}

    assert [read(row) for row in rows] == [pytest.approx(read(row), abs=2e-4) for row in expected]
