"""The checks of all the example kernels."""

from targets.ascend import cube_examples, examples, vector_examples

CHECKS = [
    value
    for module in (examples, vector_examples, cube_examples)
    for name, value in vars(module).items()
    if name.startswith("check_")
]
