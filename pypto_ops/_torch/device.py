"""The private parts of PyTorch with which the stand-in makes an `npu` device in Python."""

import torch
from torch._C._functorch import is_functorch_wrapped_tensor, peek_interpreter_stack
from torch._prims import rng_prims
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

# The dispatcher
AutoDispatchBelowAutograd = torch._C._AutoDispatchBelowAutograd
all_op_names = torch._C._dispatch_get_all_op_names
allows_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors
has_kernel_for_dispatch_key = torch._C._dispatch_has_kernel_for_dispatch_key
privateuse1_backend_name = torch._C._get_privateuse1_backend_name

# Tensors and storage
create_empty_tensor = torch._C._acc.create_empty_tensor
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg
storage_from_data_pointer = torch._C._construct_storage_from_data_pointer

# Which kernels SDPA may use
is_flash_sdp_enabled = torch._C._get_flash_sdp_enabled
is_math_sdp_enabled = torch._C._get_math_sdp_enabled
