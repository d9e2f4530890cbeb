/* For cases in which a kernel finds its operands in a table: the tensors, and the table's entry. */
#pragma once
#include "client.h"

static Tensor target, source;
static Operands entry;

static void begin(void) {
    target = filled(PIECE);
    source = filled(PIECE);
    entry = operands(target, source, target);
}
