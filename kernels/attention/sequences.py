"""Reads where each packed sequence lies. Lengths that break the rules stop the launch."""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import PAGED, sequence_at
from pypto_ops.kernels.common.indices import read_index, view_indices


def view_lengths(cu_seq_q, cu_seq_k, seqused_k, t):
    return pl.make_tuple(
        query_totals=view_indices(cu_seq_q, t.sequences + 1, t.cu_seq_q_bytes),
        key_totals=view_indices(cu_seq_k, t.sequences + 1, t.cu_seq_k_bytes),
        used_keys=view_indices(seqused_k, t.sequences, t.seqused_k_bytes),
    )


def read_sequence(lengths, t, number, form):
    """Sequences are read in order. The last, number `t.sequences`, has the queries left over."""
    first_query = read_index(lengths.query_totals, number)
    if number == 0 and first_query != 0:
        pl.trap()  # cu_seq_q does not start at 0
    queries = t.queries - first_query
    first_key = 0
    keys = 0
    if number < t.sequences:
        query_end = read_index(lengths.query_totals, number + 1)
        if query_end < first_query or query_end > t.queries:
            pl.trap()  # cu_seq_q falls, or passes the end of q
        queries = query_end - first_query
        if form == PAGED:
            keys = t.table_width * t.page_size
        else:
            first_key = read_index(lengths.key_totals, number)
            key_end = read_index(lengths.key_totals, number + 1)
            if number == 0 and first_key != 0:
                pl.trap()  # cu_seq_k does not start at 0
            if key_end < first_key or key_end > t.keys:
                pl.trap()  # cu_seq_k falls, or passes the end of k
            keys = key_end - first_key
        if t.seqused_k_bytes > 0:
            used = read_index(lengths.used_keys, number)
            if used < 0 or used > keys:
                pl.trap()  # seqused_k is negative, or more than the sequence has room for
            keys = used
    return sequence_at(t, number if form == PAGED else 0, first_query, queries, first_key, keys)
