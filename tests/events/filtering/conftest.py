import pytest

from jaxfd.events.filtering import dense, diagnoser, elimination


@pytest.fixture(params=["dense", "sparse"])
def engine(request, monkeypatch):
    """Send even a small plant through each form of the matrices, the sparse in JAX's floats."""
    if request.param != "dense":
        monkeypatch.setattr(dense, "MAX_STATES", 0)
        monkeypatch.setattr(elimination, "_MOVE_COST", 0.02)
        monkeypatch.setattr(diagnoser, "needs_float64", lambda *_: False)
    if request.param == "series":
        monkeypatch.setattr(elimination, "MAX_CORE", -1)
    return request.param
