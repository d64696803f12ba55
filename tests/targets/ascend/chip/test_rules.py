"""Each test spoils a generated source, and expects the run to name the rule that it then breaks."""

import re

import pytest
import torch
from catalog import examples
from support import randn
from targets.ascend.chip.target import BrokenRuleError


def fused_product():
    torch.ops.pypto.linear(randn(45, 50), randn(70, 50), None, "silu")


def short_product():
    torch.ops.pypto.matmul(randn(5, 300).half(), randn(300, 70).half())


def spoil(chip, pattern, replacement):
    def edit(source):
        spoiled, count = re.subn(pattern, replacement, source)
        assert count
        return spoiled

    chip.edit = edit


MISTAKES = {
    "rows out of L0C are not rounded": (
        fused_product,
        (r"round_up\(([^,]+), 8\)", r"\1"),
        "from L0C to the UB, the bytes of an ND row is 24, not a multiple of 32",
    ),
    "no barrier follows a small product": (
        short_product,
        (r"pipe_barrier\(PIPE_M\)", ""),
        r"pipe M writes L0C at 0 twice, with no pipe_barrier\(PIPE_M\)",
    ),
    "a vector core is not reset": (
        examples.check_shared_ids,
        (r"reset_core\(\w+\)", ""),
        "the loop size of moves into the UB is as an earlier op left it",
    ),
    "a cube core is not reset": (
        short_product,
        (r"reset_core\(\w+\)", ""),
        "the atomic mode is as an earlier op left it",
    ),
    "a load takes no mutex": (
        examples.check_shared_ids,
        (r"(un)?lock<PIPE_MTE2>\(.*\)", ""),
        "pipe V reads the UB at 0, and nothing makes it wait for the write by pipe MTE2",
    ),
    "a store's mutex is released early": (
        examples.check_shared_ids,
        (r"(TSTORE.*;)\s*(unlock.*;)", r"\2 \1"),
        "pipe V writes the UB at 0x1000, and nothing makes it wait for the read by pipe MTE3",
    ),
    "a mutex is not released": (
        examples.check_shared_ids,
        (r"unlock<PIPE_MTE2>\(.*\)", ""),
        "mutex 0 is taken again before it is released",
    ),
    "the cube waits for only one vector core": (
        examples.check_there_and_back,
        (r"wait_intra_block\(PIPE_MTE1, 0 \+ 16\)", ""),
        "pipe MTE3 writes L1 at 0x200, and nothing makes it wait for the read by pipe MTE1",
    ),
    "the cube signals only one vector core": (
        examples.check_there_and_back,
        (r"set_intra_block\(PIPE_FIX, 1 \+ 16\)", ""),
        "deadlock: block 0, vector core 0 waits for barrier 2",
    ),
    "a flag is not waited for": (
        examples.check_by_hand,
        (r"wait_flag\(.*\)", ""),
        "flag 3 from pipe MTE2 to S is set and never waited for",
    ),
    "the last product keeps its unit flag": (
        examples.check_on_the_cube,
        ("AccPhase::Final", "AccPhase::Partial"),
        "pipe FIX would wait for ever for a unit flag",
    ),
    "a move split by rows has an odd number": (
        examples.check_there_and_back,
        (r"round_up\(([^,]+), 2\)", r"\1"),
        "split by rows: mSize is 27",
    ),
    "a tile is misaligned": (
        examples.check_shared_ids,
        (r"at<\w+, 0x1000>\(\)", "0x1004"),
        "the address of a register's load or store is 4100, not a multiple of 32",
    ),
    "a loop runs past its tensor": (
        examples.check_shared_ids,
        (r"i_1 < 4", "i_1 < 5"),
        "pipe MTE2 reaches 256 bytes of GM that are in no tensor",
    ),
}


@pytest.mark.parametrize("run", dict.fromkeys(run for run, _, _ in MISTAKES.values()))
def test_the_sources_pass_as_they_are(chip, run):
    run()
    assert chip.launches


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_breaks_its_rule(chip, mistake):
    run, edit, message = MISTAKES[mistake]
    spoil(chip, *edit)
    with pytest.raises(BrokenRuleError, match=message):
        run()


@pytest.mark.parametrize(
    ("run", "edit"),
    [
        (examples.check_shared_ids, ("TADD", "TSUB")),
        (examples.check_shared_ids, (r"TLOAD.*;", ";")),
        (short_product, (r"(TileType::Left.*)CompactMode::Normal", r"\1CompactMode::Null")),
    ],
    ids=["a wrong instruction", "poison", "a tail that is not compact"],
)
def test_wrong_values_differ_from_sim(chip, run, edit):
    spoil(chip, *edit)
    with pytest.raises(AssertionError, match="of sim's norm"):
        run()
