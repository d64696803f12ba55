// Puts an operand into the form that the microkernel reads. Operands here have K as their columns.
#pragma once

#include "host/base/storage.h"
#include "host/base/view.h"

namespace pypto {

// The element type that the microkernel multiplies for operands of `dtype`.
DataType compute_type(DataType dtype);

inline int64_t elements_per_word(DataType dtype) { return 4 / size_of(compute_type(dtype)); }

// The microkernel reads rows of words, in ND or NZ. `as_word_rows` gives the operand itself if it
// has such rows, and otherwise a copy in `scratch`.
bool has_word_rows(const View& operand);
View as_word_rows(const View& operand, Storage& scratch);
View copy_word_rows(const View& operand, Storage& scratch);

int64_t packed_bytes(const View& operand);

// Writes panels as wide as `next_panel_lanes` says, laid out [panel][word of K][row].
void pack_panels(char* panels, const View& operand, Storage& scratch);

// Packs a frozen float operand, into panels that are all kPanelLanes wide. `panels` must hold
// zeros.
int64_t frozen_panel_bytes(const View& operand);
void pack_frozen_panels(char* panels, const View& operand);

}  // namespace pypto
