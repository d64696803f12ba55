"""The online softmax: `softmax(S) @ V` on a vector core, from one block of S's columns at a time.

Each row keeps the largest score so far, and sums that are taken relative to it. When a block raises
that maximum, `rescale` brings the earlier sums down to match:

    reset            row_max = lowest, row_sum = 0
    for each block:
        find_block_max   block_max = max(S)
        exponentiate     rescale = exp(row_max - new_max), row_max = new_max, P = exp(S - row_max)
        update_row_sum   row_sum = row_sum * rescale + sum(P)
        accumulate       acc = acc * rescale + P @ V
    finalize         logsumexp = row_max + log(row_sum)
    normalize        out = acc / row_sum

The caller makes and masks S, and multiplies P by V. Every call stands in a vector section, and
needs at least one row.

The caller may run `accumulate` and what follows it some blocks late, even after it has begun other
rows. So there are slots for several `rescale`s, and for the statistics of several jobs.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.per_row import make_per_row, per_row


def make_softmax(rows, lag):
    """The state of up to `rows` rows. The caller owns `acc`, an fp32 tile as wide as V."""
    row_max = make_per_row(rows, lag + 1)
    row_sum = make_per_row(rows, lag + 1)
    scratch = make_per_row(rows)
    rescale = make_per_row(rows, lag + 1)
    logsumexp = make_per_row(rows)
    return pl.make_tuple(
        row_max=row_max,
        row_sum=row_sum,
        scratch=scratch,
        rescale=rescale,
        logsumexp=logsumexp,
        slots=lag + 1,
    )


def softmax_of(state, job, block):
    """What the functions below take: the state for one job and block, each counted from 0."""
    has_slots = state.slots > 1
    return pl.make_tuple(
        state=state,
        job=job % state.slots if has_slots else 0,
        block=block % state.slots if has_slots else 0,
    )


def reset(softmax, rows, lowest):
    """`lowest` is finite, so that a score of -inf gives P = 0 even if its row has no other."""
    pl.expands(per_row(softmax.state.row_max, rows, softmax.job).line, lowest)
    pl.expands(per_row(softmax.state.row_sum, rows, softmax.job).line, 0.0)


def reset_to_sinks(softmax, rows, lowest):
    """In place of `reset`, once `row_sum` holds a first score for each row, which has no value."""
    row_max = per_row(softmax.state.row_max, rows, softmax.job)
    row_sum = per_row(softmax.state.row_sum, rows, softmax.job)
    pl.maximum(row_max.line, row_sum.line, lowest)
    pl.sub(row_sum.line, row_sum.line, row_max.line)
    pl.exp(row_sum.line, row_sum.line)


def find_block_max(softmax, scores, scratch, rows):
    pl.maximum(per_row(softmax.state.scratch, rows).column, scores, scratch, dim=0)


def exponentiate(softmax, scores, rows):
    """Turns `scores` into P, in place."""
    row_max = per_row(softmax.state.row_max, rows, softmax.job)
    new_max = per_row(softmax.state.scratch, rows)  # as `find_block_max` left it
    rescale = per_row(softmax.state.rescale, rows, softmax.block)
    pl.maximum(new_max.line, new_max.line, row_max.line)
    pl.sub(rescale.line, row_max.line, new_max.line)
    pl.exp(rescale.line, rescale.line)
    pl.move(row_max.line, new_max.line)
    pl.expand_sub(scores, scores, row_max.column)
    pl.exp(scores, scores)


def update_row_sum(softmax, probs, scratch, rows):
    """This is apart from `exponentiate` so that P can leave for the cube core first."""
    row_sum = per_row(softmax.state.row_sum, rows, softmax.job)
    block_sum = per_row(softmax.state.scratch, rows)
    pl.sum(block_sum.column, probs, scratch)
    rescale = per_row(softmax.state.rescale, rows, softmax.block)
    pl.mul(row_sum.line, row_sum.line, rescale.line)
    pl.add(row_sum.line, row_sum.line, block_sum.line)


def accumulate(softmax, acc, product, rows):
    """Adds the block's `P @ V`. For a job's first, either clear `acc` or move the product there."""
    rescale = per_row(softmax.state.rescale, rows, softmax.block)
    pl.expand_mul(acc, acc, rescale.column)
    pl.add(acc, acc, product)


def finalize(softmax, rows, min_row_sum):
    """Returns the rows' logsumexp as a line, which has 0 for a row whose scores are all -inf.

    Such a row's output is 0 if `min_row_sum` is 1, and NaN if it is 0.
    """
    row_max = per_row(softmax.state.row_max, rows, softmax.job)
    row_sum = per_row(softmax.state.row_sum, rows, softmax.job)
    has_scores = per_row(softmax.state.scratch, rows)
    logsumexp = per_row(softmax.state.logsumexp, rows)
    # The largest score gives P = 1, so a row's sum is either 0 or at least 1.
    pl.minimum(has_scores.line, row_sum.line, 1.0)
    pl.maximum(row_sum.line, row_sum.line, min_row_sum)
    pl.log(logsumexp.line, row_sum.line)
    pl.add(logsumexp.line, logsumexp.line, row_max.line)
    pl.mul(logsumexp.line, logsumexp.line, has_scores.line)
    return logsumexp.line


def normalize(softmax, out, acc, dtype, rows):
    """Follows `finalize`, and fills `out`, a tile of `dtype`. In fp32, `out` may be `acc`."""
    row_sum = per_row(softmax.state.row_sum, rows, softmax.job)
    if dtype == pl.DT_FP32:
        pl.expand_div(out, acc, row_sum.column)
    else:
        # Multiplying is quicker than dividing, and the cast hides its extra rounding.
        reciprocal = per_row(softmax.state.scratch, rows)
        pl.expands(reciprocal.line, 1.0)
        pl.div(reciprocal.line, reciprocal.line, row_sum.line)
        pl.expand_mul(acc, acc, reciprocal.column)
        pl.cast(out, acc, mode=pl.RoundMode.CAST_RINT)
