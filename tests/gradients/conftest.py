"""Fixtures for the tests of gradients."""

import pytest

import parallel_device as pdev


@pytest.fixture(params=["eager", "traced"])
def staged(request):
    """A decorator for the function under test, which computes gradients from its arguments."""
    return pdev.function if request.param == "traced" else lambda fn: fn
