"""Divides a grid of cases between `make test` and `make test-slow`."""

import pytest


def grid(quick, full):
    """Parameters for the cases of both lists, once each. Those that are not in `quick` are marked slow."""
    others = (case if isinstance(case, tuple) else (case,) for case in full if case not in quick)
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in others)]
