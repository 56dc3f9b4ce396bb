// Compiled once per instruction set; the build defines INSTRUCTION_SET as its name.
#include "attention.h"
#include "linear.h"
#include "norm.h"

namespace headrace {

const Kernels INSTRUCTION_SET = {
    {linear<float>, attention<float>},
    {linear<bfloat16>, attention<bfloat16>},
    norm,
};

}  // namespace headrace
