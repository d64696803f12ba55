"""The private parts of PyTorch that this package uses, so that an upgrade has one place to check.

`import torch` has already loaded everything that is named here. Dynamo, Inductor and DTensor take
seconds to import, so their names are in `compiler.py`, `inductor.py` and `dtensor.py`. Those that
only the stand-in needs are in `device.py`.
"""

from __future__ import annotations

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import CompileContext, TracingContext
from torch._library.autograd import Info, make_autograd_impl
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import infer_size
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.amp.autocast_mode import _enter_autocast
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

EXTENSION_FILE = torch._C.__file__  # torch's C functions can be found through this library

# Autograd and autocast
DisableAutocast = torch._C._DisableAutocast
any_requires_grad = torch._C._any_requires_grad
increment_version = torch._C._increment_version
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

# Storage
has_storage = torch._C._has_storage
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

# Tracing
DispatchModeKey = torch._C._TorchDispatchModeKey
dispatch_mode_count = torch._C._len_torch_dispatch_stack
get_dispatch_mode = torch._C._get_dispatch_mode
is_dispatch_key_included = torch._C._dispatch_tls_is_dispatch_key_included
is_jit_tracing = torch._C._is_tracing
parse_schema = torch._C.parse_schema
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]


def graph_break(msg: str) -> None:
    """Call this only while Dynamo is tracing, since it would import Dynamo otherwise."""
    torch._dynamo.graph_break(msg=msg)


def cuda_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)
