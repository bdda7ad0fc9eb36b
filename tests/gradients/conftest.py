"""Fixtures for the tests of gradients."""

import pytest


@pytest.fixture
def staged():
    """A decorator for the function under test, which computes gradients from its arguments."""
    return lambda fn: fn
