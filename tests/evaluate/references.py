"""Plain and slow forms of what jaxfd.evaluate works out."""

import numpy as np

from jaxfd.evaluate.counting import Windows


def plain_windows(count, true_count, occurrences):
    """Walk through each row of counts, given the true count at each symbol and at the end."""
    rows = []
    for row in count:
        false_counts = misses = covered = 0
        for so_far in true_count[np.diff(row, prepend=0) > 0]:
            false_counts += so_far == covered
            misses += max(so_far - covered - 1, 0)
            covered = so_far
        rows.append((row.max(initial=0), false_counts, misses, occurrences - covered, occurrences))
    return Windows(*np.array(rows, float).T)
