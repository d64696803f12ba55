"""`pl.system`: flags, barriers and mutexes."""

from pypto_ops.ir.ops.sync import (
    bar_all,
    bar_fix,
    bar_m,
    bar_mte1,
    bar_mte2,
    bar_mte3,
    mutex_lock,
    mutex_unlock,
    set_cross_core,
    sync_all,
    sync_dst,
    sync_src,
    wait_cross_core,
)
