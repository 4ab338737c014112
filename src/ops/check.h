// The switch that checks live calls. check_linear() is the comparison itself.
#pragma once

#include "nybble/linear.h"

namespace nybble {

/// With NYBBLE_CHECK set, checks a call that was just made. On stderr it says how a weight's first call
/// fared, and any later one that is twice as far off.
void check_if_asked(const LinearArgs& args);

}  // namespace nybble
