"""Rounding to 16 bits, seen through steps whose exact results are known."""

import numpy as np
import pytest

from tests import reference
from tests.rig import Rig

# A value, and the fraction of its spacing by which a step moves it. At a power of two the spacing
# changes, and below 2^-14 that of fp16 stops shrinking.
MOVES = [
    *[(0.3, -0.3), (-0.7, 0.5), (1000.0, 0.05), (-1.999, -0.9), (1.0, 0.25), (-1.0, 0.1)],
    *[(2.0, 0), (-0.5, 0), (-4.0, -0.5), (-1.0, -0.1), (-0.25, -0.3), (0.5, -0.1), (8.0, -0.4)],
    *[(0.0, 0.4), (0.0, -0.35), (0.0, 0), (3e-6, 0.75), (-3e-6, -0.2), (3e-6, 0), (-3e-6, 0)],
    *[(6e-5, 0.5), (-4e-5, 0.3), (2.0**-14, -0.6), (-(2.0**-14), 0.3)],
]
STARTS, FRACTIONS = np.array(MOVES).T


def nudge(backend, precision, count, side, key=0):
    """Move 16-bit rows by FRACTIONS of a spacing. Returns the exact and the stored results."""
    start = reference.nearest(STARTS, precision)
    change = FRACTIONS * np.maximum(reference.spacing(start, precision), 2.0**-100)
    # The rows' product is cancelled by the rating, so that e is 1 and the step is the other row.
    rows = [np.tile([*start, 0], (count, 1)), np.tile([*(change * 2.0**-20), 0], (count, 1))]
    pools, order = ("narrow", "wide"), -1 if side else 1
    triples = [(n, n, 2.0**20) for n in range(count)]
    rig = Rig(
        backend,
        triples,
        len(MOVES),
        pools[::order],
        precision,
        rows[::order],
        conflicts="overwrite",
    )
    rig.train(lr=1.0, reg=0.0, key=key)
    return (start + change).astype(np.float32).astype(float), rig.rows()[side][:, :-1]


@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_rounding_to_nearest_breaks_ties_to_even(backend, format):
    exact, stored = nudge(backend, format, 8, side=1)
    assert (stored == reference.nearest(exact, format)).all()


@pytest.mark.parametrize("side", [0, 1], ids=["users", "items"])
@pytest.mark.parametrize("precision", ["fp16_sr", "bf16_sr"])
def test_stochastic_rounding_picks_a_neighbour_without_bias(backend, precision, side):
    count = 6000
    exact, stored = nudge(backend, precision, count, side)
    gap = reference.spacing(exact, precision)
    below = np.floor(exact / gap) * gap
    chance, went_up = (exact - below) / gap, stored == below + gap
    assert ((stored == below) | went_up).all()
    assert (np.abs(went_up.mean(0) - chance) <= 4.5 * np.sqrt(chance * (1 - chance) / count)).all()


def test_the_noise_follows_the_epochs_key(backend):
    first, again, other = (nudge(backend, "fp16_sr", 64, 1, key)[1] for key in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
