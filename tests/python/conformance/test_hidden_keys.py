"""A key or a value that a query does not see changes no bit of its result."""

import numpy as np
import pytest
from conformance.dtypes import wide
from conformance.expectations import Bits
from wire import step

# Past one tile of queries, one block of keys and one tile of values, on every backend.
QUERIES = 70
KEYS = 101
VALUE_SIZE = 66
ROWS, COLUMNS = np.indices((QUERIES, KEYS))
CAUSAL = COLUMNS <= ROWS + KEYS - QUERIES
# The last key is hidden from every query, and the first query sees nothing.
WINDOW = (np.abs(COLUMNS - ROWS - 15) < 20) & (ROWS > 0)


def ways_to_hide(draw):
    """What each query sees, with the step's fields and its mask."""
    additive = np.where(WINDOW, draw(QUERIES, KEYS), draw.of(-np.inf))
    return {
        "causal": (CAUSAL, dict(causal=True), None),
        "offset": (COLUMNS <= ROWS - 2, dict(causal=True, causal_offset=-2), None),
        "bool": (WINDOW, dict(mask="mask"), WINDOW),
        "additive": (WINDOW, dict(mask="mask"), additive),
        "both": (
            WINDOW & (COLUMNS <= ROWS + 9),
            dict(mask="mask", causal=True, causal_offset=9),
            np.where(COLUMNS <= ROWS + 9, additive, draw.of(np.nan)),
        ),
    }


def attend(caller, inputs, **fields):
    steps = [step("attention", "y", query="query", key="key", value="value", **fields)]
    return caller.fetch(steps, inputs)[0][0]


@pytest.mark.parametrize("way", ["causal", "offset", "bool", "additive", "both"])
@pytest.mark.parametrize("poisoned", ["key", "value"])
def test_only_the_queries_that_see_a_poison_get_it(servers, float_draws, way, poisoned):
    for draw in float_draws:
        seen, fields, mask = ways_to_hide(draw)[way]
        # Positive queries give an infinite key a score of the same sign.
        clean = dict(
            query=draw.positive(1, QUERIES, 3),
            key=draw(1, KEYS, 3),
            value=draw(1, KEYS, VALUE_SIZE),
        )
        if mask is not None:
            clean["mask"] = mask
        spoilt = clean | {poisoned: clean[poisoned].copy()}
        if poisoned == "key":
            places = [(KEYS - 1, 0, np.nan), (95, 1, np.inf), (60, 2, np.nan)]
        else:
            places = [(KEYS - 1, 0, np.nan), (40, 1, np.inf), (66, 65, -np.inf), (0, 2, np.nan)]
        wanted = np.zeros((QUERIES, VALUE_SIZE))
        for key, column, poison in places:
            spoilt[poisoned][0, key, column] = poison
            if poisoned == "key":
                wanted[seen[:, key]] = np.nan
            else:
                wanted[seen[:, key], column] = poison
        is_reached = wanted != 0
        assert is_reached.any() and not is_reached.all()

        for caller in servers.by_name.values():
            before = attend(caller, clean, **fields)
            after = attend(caller, spoilt, **fields)
            Bits(before[~is_reached]).check(after[~is_reached])
            np.testing.assert_array_equal(wide(after)[is_reached], wanted[is_reached])


def test_a_seen_nan_spoils_the_result_even_with_a_weight_of_zero(servers, float_draws):
    for draw in float_draws:
        inputs = dict(
            query=draw.of(np.ones((1, 3, 1))),
            key=draw.of([[[0], [-10_000], [-np.inf]]]),
            value=draw.of([[[1, 2], [np.nan, 0], [0, np.nan]]]),
        )
        for caller in servers.by_name.values():
            got = wide(attend(caller, inputs, causal=True))
            np.testing.assert_array_equal(got, [[1, 2], [np.nan, 2], [np.nan, np.nan]])
