// The whole public API.
#pragma once

#include "nybble/checkpoint.h"
#include "nybble/decoder.h"
#include "nybble/experts.h"
#include "nybble/fused.h"
#include "nybble/linear.h"
#include "nybble/model.h"
#include "nybble/producer.h"
#include "nybble/types.h"
#include "nybble/weight.h"
