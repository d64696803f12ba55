"""`pypto_ops.autotune`: chooses a tiling key by trying each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import graph_break, tree_leaves, tree_map_only
from pypto_ops.errors import LaunchTypeError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import Key
from pypto_ops.runtime import tracing
from pypto_ops.runtime.fingerprint import fingerprint
from pypto_ops.runtime.selection import target_on
from pypto_ops.runtime.tensors import copy_with_storage, is_abstract
from pypto_ops.targets.tuning import best_option


def autotune(keys: Sequence[Key]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `launch(key, *args)`, which is then called without `key` and gets the fastest.

    The choice is made once for each target and each set of shapes, strides and dtypes, and is kept
    in the cache. Trials run on copies of the tensors. On `sim` they go by the estimated time on an
    Ascend 950. A key that does not compile, or that the launch refuses, is passed over.
    """
    keys = list(keys)
    if not keys or not all(isinstance(key, dict) for key in keys):
        raise LaunchTypeError(f"autotune takes a list of one or more dicts, got {keys!r}")

    def decorate(launch: Callable[..., Any]) -> Callable[..., Any]:
        chosen: dict[Any, Key] = {}

        @functools.wraps(launch)
        @tracing.skipped_by_dynamo
        def tuned(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                graph_break(tracing.NEEDS_AN_OP)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if not tensors or any(map(is_abstract, tensors)):
                return launch(keys[0], *args, **kwargs)
            device, target = tensors[0].device, target_on(tensors[0].device)
            layouts = tuple((x.shape, x.stride(), x.dtype) for x in tensors)
            work = (target.name, target.workers(CoreKind.CUBE), device, layouts)
            if work not in chosen:
                policy = policy_for(target)

                def cost(option: int) -> float:
                    copies, named = tree_map_only(Tensor, copy_with_storage, (args, kwargs))
                    return policy.cost(lambda: launch(keys[option], *copies, **named), device)

                identity = (fingerprint(launch), keys, work, policy.hardware(device))
                chosen[work] = keys[best_option(identity, len(keys), cost)]
            return launch(chosen[work], *args, **kwargs)

        return tuned

    return decorate
