"""The autotuner: tries each way to do a piece of work, and remembers the best, on disk too."""

from __future__ import annotations

import math
from collections.abc import Callable

from pypto_ops.errors import CompileError, LaunchError
from pypto_ops.targets.cache import cache_key, store_choice, stored_choice

_chosen: dict[str, int] = {}


def remembered(work: object, count: int) -> int | None:
    """The number of the best of `count` options, if any process has tuned `work`."""
    key = cache_key(work)
    if key not in _chosen and (stored := stored_choice(key)) in range(count):
        _chosen[key] = stored
    return _chosen.get(key)


def best_option(work: object, count: int, cost: Callable[[int], float]) -> int:
    """An option that does not compile, or whose launch is refused, is passed over."""
    if (known := remembered(work, count)) is not None:
        return known
    costs, errors = [], []
    for option in range(count):
        try:
            costs.append(cost(option))
        except (CompileError, LaunchError) as error:
            costs.append(math.inf)
            errors.append(error)
    if len(errors) == count:
        raise errors[0]
    key = cache_key(work)
    _chosen[key] = best = costs.index(min(costs))
    store_choice(key, best)
    return best
