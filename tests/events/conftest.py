import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(unoptimised):
    """These tests spend their time compiling. With one setting, they also share programs."""
