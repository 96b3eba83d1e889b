"""Divides a grid of cases between `make test` and `make test-slow`."""

import pytest


def grid(quick, full):
    """Parameters for the tuples of both lists, once each. Those that are not in `quick` are marked slow."""
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in full if case not in quick)]
