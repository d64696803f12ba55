"""The command, on the stand-in device. The processes that it starts run this file's top level too."""

import os
import sys

import pypto_ops.standin
from pypto_ops.cli import main, selftest
from pypto_ops.runtime.selection import target_named
from pypto_ops.targets.ascend import device

pypto_ops.standin.install()
sys.modules["torch_npu"].__version__ = "a stand-in"
device.require_ascend_950 = lambda: None  # it refuses the stand-in
selftest.SELFTEST_CALLS_PER_OP = 2
if os.environ.get("FAKE_GOOD_BOARD"):
    target_named("ascend").build = target_named("cpu").build

if __name__ == "__main__":
    sys.exit(main())
