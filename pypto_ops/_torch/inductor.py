"""The private parts of Inductor's code generator, which take 25 MiB to import."""

from torch._inductor.codegen import wrapper
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import noop_registry
from torch._inductor.virtualized import V
