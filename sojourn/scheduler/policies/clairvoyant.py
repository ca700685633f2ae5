"""A lower bound on a round's length, for someone who knew every arrival and departure."""

import numpy as np
from scipy import optimize, sparse

from sojourn.numerics import Floats, Ints


def shortest_round_s(
    ready_s: Floats, leaves_s: Floats, step_s: Floats, full_steps: Ints, updates: int, steps: float
) -> float:
    """Return the soonest that `updates` vehicles can deliver `steps` steps between them.

    `ready_s` is when each could deliver with no steps done. The radio is taken to be free and
    steps to be divisible, so no scheduler can do better.
    """
    count = len(ready_s)
    max_steps = np.clip((leaves_s - ready_s) / step_s, 0, full_steps)
    # The variables: whether each vehicle is chosen, each one's steps, and the round's length.
    one, each = np.ones((1, count)), sparse.eye(count)
    rows = [
        ([one, None, None], updates, updates),
        ([None, one, None], steps, np.inf),
        ([-each, each, None], 0, np.inf),
        ([sparse.diags(max_steps), -each, None], 0, np.inf),
        ([sparse.diags(ready_s), sparse.diags(step_s), -one.T], -np.inf, 0),
    ]
    heights = [1, 1, count, count, count]
    matrix = sparse.bmat(
        [[b if b is None else sparse.coo_array(b) for b in row[0]] for row in rows]
    )
    lower, upper = (np.repeat([row[side] for row in rows], heights) for side in (1, 2))
    result = optimize.milp(
        np.append(np.zeros(2 * count), 1),
        constraints=optimize.LinearConstraint(matrix, lower, upper),
        integrality=np.append(np.ones(count), np.zeros(count + 1)),
        bounds=optimize.Bounds(0, np.append(np.ones(count), np.full(count + 1, np.inf))),
        options={"time_limit": 0.5, "mip_rel_gap": 0.02},
    )
    return float(result.mip_dual_bound or "nan")  # a proven bound, even if time ran out
