// The whole public API.
#pragma once

#include "nybble/linear.h"
#include "nybble/types.h"
#include "nybble/weight.h"
