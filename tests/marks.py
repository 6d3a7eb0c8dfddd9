import pytest


def thorough(*values):
    """A case that CI leaves out."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.thorough])
