// The spellings of the enums whose names the public headers do not give.
#pragma once

#include "nybble/experts.h"
#include "nybble/producer.h"

namespace nybble {

NormStyle parse_norm_style(std::string_view name);
ProducerKind parse_producer_kind(std::string_view name);
GateFunction parse_gate_function(std::string_view name);

}  // namespace nybble
