/* Times the hooks as a framework calls them, with 10,000 blocks live whose bounds keep coming back.
 * For each operation it allocates an output, activates that and two inputs, deactivates the three,
 * and frees an old block. The three hooks that do nothing are left out.
 *
 * Usage: calls THREADS mean|tail idle|active. With `active`, a block stays activated for its whole
 * life. */
#include "timing.h"

enum { OPERATIONS = CALLS / 8 };

/* The live blocks, and then a tenth as many that are spare. */
static Block all_blocks[MOST_THREADS][LIVE + LIVE / 10];
static int stays_active;

static void swap(Block *first, Block *second) {
    Block kept = *first;
    *first = *second;
    *second = kept;
}

static void operate(Worker *worker, unsigned operations) {
    Block *blocks = all_blocks[worker->index];
    while (operations--) {
        Block *output = &blocks[worker->live + below(worker, worker->live / 10)];
        Block used[] = {*output, blocks[below(worker, worker->live)], blocks[below(worker, worker->live)]};
        CALL(fromFrameworkMalloc((void *)output->start, output->bytes));
        for (int i = 0; i < 3; i++) CALL(fromFrameworkActivateTensor(used[i].start, used[i].bytes));
        for (int i = stays_active; i < 3; i++) CALL(fromFrameworkDeactivateTensor(used[i].start, used[i].bytes));
        swap(output, &blocks[below(worker, worker->live)]);
        if (stays_active) CALL(fromFrameworkDeactivateTensor(output->start, output->bytes));
        CALL(fromFrameworkFree((void *)output->start));
    }
}

static void prepare(Worker *worker) {
    Block *blocks = all_blocks[worker->index];
    uint64_t next = worker->base;
    for (unsigned i = 0; i < worker->live + worker->live / 10; i++) {
        blocks[i] = (Block){next, any_size(worker, 16)};
        next += blocks[i].bytes;
        swap(&blocks[i], &blocks[below(worker, i + 1)]);
    }
    for (unsigned i = 0; i < worker->live; i++) {
        fromFrameworkMalloc((void *)blocks[i].start, blocks[i].bytes);
        if (stays_active) fromFrameworkActivateTensor(blocks[i].start, blocks[i].bytes);
    }
    operate(worker, OPERATIONS / 4);
}

static void work(Worker *worker) { operate(worker, OPERATIONS); }

int main(int count, char **arguments) {
    if (count != 4) return 2;
    stays_active = !strcmp(arguments[3], "active");
    return measure(arguments[1], arguments[2]);
}
