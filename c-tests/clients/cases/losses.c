/* Programs whose kernels must work across the link, step after step. */
#include "client.h"

enum { STEPS = 40 };

CASE(losses, tensor_over_the_budget, "special") {
    Tensor large = filled(BUDGET + 8 * MIB), part = slice(large, 0, MIB);
    for (int i = 0; i < STEPS; i++) mix(part, part, part, gpu->stream);
    FINISH(large);
}

CASE(losses, operands_over_the_budget, "special") {
    Tensor first = filled(BUDGET * 3 / 4), second = filled(BUDGET * 3 / 4), part = slice(first, 0, MIB);
    for (int i = 0; i < STEPS; i++) mix(part, part, slice(second, 0, MIB), gpu->stream);
    FINISH(first);
    FINISH(second);
}
