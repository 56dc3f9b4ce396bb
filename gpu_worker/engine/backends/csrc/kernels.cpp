// This file is compiled once per instruction set. The build defines INSTRUCTION_SET as its name.
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "norm.h"
#include "panels.h"
#include "sampling.h"

namespace headrace {

const Kernels INSTRUCTION_SET = {
    linear,    experts, stacked,     gated_delta, norm,        grouped_norm,
    attention, sample,  fill_panels, saturate,    kBest16Bits, kHasVnni};

}  // namespace headrace
