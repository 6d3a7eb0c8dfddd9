import pytest


@pytest.fixture(autouse=True)
def _compile_quickly():
    """These tests spend their time compiling. With one setting, they also share programs."""
