// Compiles a transform into the tables of formats/transform.h.
#pragma once

#include <vector>

#include "formats/transform.h"

namespace nybble {

/// Throws unless the spec is whole and finite. The result has no data yet.
Transform describe(const TransformSpec& spec);

std::vector<std::byte> packed_bytes(const TransformSpec& spec);

}  // namespace nybble
