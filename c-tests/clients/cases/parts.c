/* Kernels that use a small part of an allocation that is most of the budget, or more. */
#include "client.h"

CASE(parts, slices_of_one_array, "pages") {
    enum { SLICES = 6, BYTES = 2 * PIECE };
    Tensor whole = tensor(SLICES * BYTES), weights = filled(BYTES);
    for (int i = 0; i < SLICES; i++) fill(slice(whole, i * BYTES, BYTES), gpu->stream);
    for (int i = 0; i < 4 * SLICES; i++) {
        Tensor part = slice(whole, i % SLICES * BYTES, BYTES);
        for (int j = 0; j < 2; j++) mix(part, weights, part, gpu->stream);
    }
    /* The same kernel, from the same pointer, now uses far more than it did. */
    mix(whole, whole, whole, gpu->stream);
    FINISH(whole);
    FINISH(weights);
}

CASE(parts, sparse_tables, "pages") {
    Tensor tables[] = {filled(6 * PIECE), filled(6 * PIECE)}, row = filled(4096);
    for (int i = 0; i < 40; i++) {
        mix(row, slice(tables[i % 2], 0, 4096), row, gpu->stream);
        CHECK(api.synchronize(gpu->stream));
    }
    FINISH(row);
    for (int i = 0; i < 2; i++) FINISH(tables[i]);
}
