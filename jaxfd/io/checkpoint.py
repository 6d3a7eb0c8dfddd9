"""Saving and restoring the live state of a filter or a diagnoser."""

import json
import os

import jax
import numpy as np

from jaxfd.core.files import atomic_path
from jaxfd.core.types import Json, PathLike, Shape
from jaxfd.detect.driver import Detector
from jaxfd.detect.results import FilterState

FORMAT, VERSION = "jaxfd state", 1


def save_state(path: PathLike, detector: Detector, state: FilterState) -> None:
    """Save the live state of a filter or a diagnoser, whole or not at all.

    The file is a NumPy `.npz` archive of plain arrays, with a version and the detector's
    fingerprint. It holds no pickle.

    Args:
        path: the file to write or replace.
        detector: the detector that made the state.
        state: from the detector's `init` or `step`.

    >>> import pathlib, tempfile
    >>> plant = fd.Automaton([("on", "tick", "on", 0.9), ("on", "slip", "on", 0.1)])
    >>> counter = fd.WindowDiagnoser(plant, [fd.Sensor("clock", ["tick"])], "slip", 0.25)
    >>> state, _ = counter.step(counter.init(), "tick")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.save_state(pathlib.Path(folder, "counter.npz"), counter, state)
    ...     state = fd.load_state(pathlib.Path(folder, "counter.npz"), counter)
    >>> _, step = counter.step(state, "tick")
    >>> round(float(step.p_fault), 2)
    0.19
    """
    write_checkpoint(path, detector, state, {})


def load_state(path: PathLike, detector: Detector) -> FilterState:
    """Restore a state that `save_state` wrote, for `detector.step` to go on from.

    A damaged file, one of another version, and the state of another model are refused with a
    `ValueError`. `save_state` has an example.

    Args:
        path: the saved state.
        detector: one built like the detector that was saved, in this process or another.
    """
    header, arrays = _read(path)
    if header["fingerprint"] != detector.fingerprint:
        raise ValueError(
            f"{path} is the state of another model, or of this one with other settings or "
            "precision. Build the detector as it was when the state was saved, or start afresh"
        )
    leaves = jax.tree.leaves(fresh := detector.init())
    if _layout(arrays) != _layout(leaves):
        raise ValueError(
            f"the arrays in {path} do not fit this detector. Use the precision and the version "
            "of jaxfd that saved them, or start afresh"
        )
    return jax.tree.unflatten(jax.tree.structure(fresh), arrays)


def write_checkpoint(
    path: PathLike, detector: Detector, state: FilterState, notes: dict[str, Json]
) -> None:
    """Save a state together with `notes`, which is anything that JSON can hold."""
    fresh = detector.init()
    expected = jax.tree.leaves(fresh)
    # A diagnoser counts in float64, but its state comes out of a user's `jit` in JAX's own floats.
    leaves = [*map(np.asarray, jax.tree.leaves(state))]
    if type(state) is type(fresh) and len(leaves) == len(expected):
        leaves = [
            a.astype(np.result_type(a.dtype, b.dtype))
            for a, b in zip(leaves, expected, strict=True)
        ]
    if type(state) is not type(fresh) or _layout(leaves) != _layout(expected):
        raise ValueError(
            "this is not a live state of this detector. Pass the state that its `init` or `step` "
            "gave, for a single run"
        )
    header = {"format": FORMAT, "version": VERSION, "fingerprint": detector.fingerprint}
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *leaves, header=json.dumps({**header, "notes": notes}))


def read_notes(path: PathLike) -> dict[str, Json]:
    """The notes saved with a state, which can be read before the detector is built."""
    return _read(path)[0]["notes"]


def _read(path: PathLike) -> tuple[dict[str, Json], list[np.ndarray]]:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            if sum(each.file_size for each in archive.zip.infolist()) > os.path.getsize(path):
                raise ValueError("a saved state is not compressed, so it cannot outgrow its file")
            header = json.loads(archive["header"].item())
            kind, version = header["format"], header["version"]
            if (kind, version) == (FORMAT, VERSION):
                arrays = [archive[f"arr_{i}"] for i in range(len(archive) - 1)]
                return {name: header[name] for name in ("fingerprint", "notes")}, arrays
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # Damage shows as any of a dozen errors of zipfile, NumPy and json.
        raise ValueError(
            f"{path} is damaged, or is not a saved state. Restore a copy, or start afresh"
        ) from error
    raise ValueError(
        f"{path} is a {kind} of version {version}, and this jaxfd reads a {FORMAT} of version "
        f"{VERSION}. Use the jaxfd that saved it, or start afresh"
    )


def _layout(leaves: list[np.ndarray]) -> list[tuple[Shape, np.dtype]]:
    return [(np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves]
