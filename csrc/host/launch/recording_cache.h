// Finds the recording for a launch, and decides which launches are recorded.
#pragma once

#include <memory>

#include "host/launch/playback.h"

namespace pypto {

// Two launches match if they have the same kernel, scalars and block count, and their allocations
// have the same sizes and overlaps. A launch that matches no earlier one gets null, and just runs.
// The next match gets a recording that has been started, which the caller must fill and `finish`.
// Later matches get that recording, ready to play. Any launch may also get null for lack of room.
std::shared_ptr<Recording> find_recording(const Launch& launch);

}  // namespace pypto
