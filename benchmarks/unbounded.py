"""The room with no bounds, or with far too wide ones, against the same with (65, 100)."""

from types import SimpleNamespace

import jaxfd as fd
from benchmarks import room


def variant(runs, bounds):
    ys, us = room.logs(int(runs))

    def filter_within(bounds):
        detector = fd.GridFilter(room.system(), room.monitor(), bounds)
        return lambda: detector.run(ys, us).p_fault[:3]

    return SimpleNamespace(
        TITLE=f"The room with {'bounds of (0, 200)' if bounds == 'wide' else 'no bounds'}",
        PEER="bounds of (65, 100)",
        OURS_UNITS=len(ys),
        PEER_UNITS=len(ys),
        ours=lambda: filter_within((0, 200) if bounds == "wide" else None),
        peer=lambda: filter_within((65, 100)),
        reference=lambda: room.reference()[: len(ys)],
    )
