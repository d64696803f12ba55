"""The private parts of Dynamo and AOTAutograd that the backend uses, and Inductor's settings."""

from torch._decomp import get_decompositions
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options, list_options
from torch.utils._python_dispatch import _get_current_dispatch_mode
