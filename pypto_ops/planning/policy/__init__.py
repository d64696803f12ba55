"""One policy for each target: all that a planner may know of where its kernel will run."""

from __future__ import annotations

from pypto_ops.planning.policy.ascend import AscendPolicy, SimPolicy
from pypto_ops.planning.policy.base import Policy
from pypto_ops.planning.policy.cpu import CpuPolicy
from pypto_ops.planning.policy.gpu import GpuPolicy
from pypto_ops.targets.base import Target

_POLICIES: dict[str, type[Policy]] = {
    "ascend": AscendPolicy,
    "sim": SimPolicy,
    "cpu": CpuPolicy,
    "triton": GpuPolicy,
}


def policy_for(target: Target) -> Policy:
    return _POLICIES[target.name](target)
