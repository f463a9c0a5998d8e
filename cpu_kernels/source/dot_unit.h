// Multiplies bf16 with AVX-512's dot product of pairs, which on AMD's CPUs is twice as fast as fp32.
#pragma once

#include "pairs.h"
#include "vector_unit.h"

using DotUnit = OnVectors<Pairs>;
