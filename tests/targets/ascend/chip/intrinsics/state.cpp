// The intrinsics that read and set a core's special registers, and those that print and stop.
#include <cstdarg>
#include <cstdio>
#include <string>

#include "core.h"

using namespace chip;

namespace {

std::string last_printed;

void set_control_field(int first, int count, uint64_t value) {
  core->control ^= (field(core->control, first, count) ^ value) << first;
}

}  // namespace

uint32_t get_block_idx() { return core->block.index; }
uint32_t get_block_num() { return blocks.size(); }
uint32_t get_subblockid() { return core->place == 2; }
uint32_t get_subblockdim() { return core->is_cube() ? 1 : core->block.vector_count; }

uint64_t sbitset0(uint64_t word, int bit) { return word & ~(uint64_t(1) << bit); }
uint64_t sbitset1(uint64_t word, int bit) { return word | uint64_t(1) << bit; }
uint64_t get_ctrl() { return core->control; }
void set_ctrl(uint64_t word) { core->control = word; }

void set_atomic_add() { set_control_field(kAtomicOp, 2, 0); }
void set_atomic_none() { set_control_field(kAtomicType, 3, 0); }
void set_atomic_f32() { set_control_field(kAtomicType, 3, 1); }
void set_atomic_f16() { set_control_field(kAtomicType, 3, 2); }
void set_atomic_s16() { set_control_field(kAtomicType, 3, 3); }
void set_atomic_s32() { set_control_field(kAtomicType, 3, 4); }
void set_atomic_s8() { set_control_field(kAtomicType, 3, 5); }
void set_atomic_bf16() { set_control_field(kAtomicType, 3, 6); }

void set_loop_size_outtoub(uint64_t word) { core->to_ub.sizes.value = word; }
void set_loop1_stride_outtoub(uint64_t word) { core->to_ub.inner_strides.value = word; }
void set_loop2_stride_outtoub(uint64_t word) { core->to_ub.outer_strides.value = word; }
void set_loop_size_ubtoout(uint64_t word) { core->from_ub.sizes.value = word; }
void set_loop1_stride_ubtoout(uint64_t word) { core->from_ub.inner_strides.value = word; }
void set_loop2_stride_ubtoout(uint64_t word) { core->from_ub.outer_strides.value = word; }
void set_loop_size_outtol1(uint64_t word) { core->to_l1.sizes.value = word; }
void set_loop1_stride_outtol1(uint64_t word) { core->to_l1.inner_strides.value = word; }
void set_loop2_stride_outtol1(uint64_t word) { core->to_l1.outer_strides.value = word; }
void set_mte2_nz_para(uint64_t word) { core->nz_layout.value = word; }
void set_mov_pad_val(uint64_t word) { core->ub_padding.value = word; }
void set_pad_val_outtol1(uint64_t word) { core->l1_padding.value = word; }
void set_loop3_para(uint64_t word) { core->matrices.value = word; }
void set_channel_para(uint64_t word) { core->channels.value = word; }
void set_quant_pre(uint64_t word) { core->scale.value = word; }
void set_fpc(uint64_t word) { core->scales_address.value = word; }

void set_vector_mask(uint64_t high, uint64_t low) {
  core->mask_halves[0].value = low;
  core->mask_halves[1].value = high;
}

void device_print(const char* format, ...) {
  char text[1000];
  va_list values;
  va_start(values, format);
  std::vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  std::fputs(text, stdout);
  last_printed = text;
}

// An assertion of PTO-ISA prints its message and then traps.
void trap() { fail("the kernel trapped. %s", std::exchange(last_printed, "").c_str()); }
