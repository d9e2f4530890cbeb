/* Times the hooks on blocks that move. 10,000 are live, and each step frees one at random and makes
 * it again at a new address and size, from 512 bytes to 4 MiB. The steps are worked out beforehand.
 *
 * Usage: moving THREADS mean|tail packed|scattered|fresh [used]
 *   packed     A block goes at the start of a gap that it fits, as an allocator would put it.
 *   scattered  It goes anywhere in such a gap.
 *   fresh      It goes above every address used so far.
 *   used       Each step also activates and deactivates the new block and two others. */
#include "timing.h"

enum { WARM_UP = 5 * LIVE, SCALES = 14, USES = 3, MOST_TRIES = 1000 };
/* The address space for each live block, about twice their mean size. */
static const uint64_t ROOM = 600 << 10;

typedef struct {
    uint64_t freed;
    /* The first is the new block. */
    Block used[USES];
} Step;

/* The live blocks form a ring in address order. The last item stands for the space's two ends. */
typedef struct {
    Block block;
    unsigned before, after;
} Item;

static Item all_items[MOST_THREADS][LIVE + 1];
static Step all_steps[MOST_THREADS][WARM_UP + CALLS / 2];
static int is_scattered, is_fresh, uses;

static Block place(Worker *worker, unsigned index, unsigned placed) {
    Item *items = all_items[worker->index], *ends = &items[LIVE];
    uint64_t bytes = any_size(worker, SCALES);
    if (is_fresh) {
        ends->block.bytes += bytes;
        return items[index].block = (Block){worker->base + ends->block.bytes - bytes, bytes};
    }
    for (unsigned tries = 0;; tries++) {
        unsigned before = below(worker, placed + 1);
        if (before == placed || before == index) before = LIVE;
        if (tries == MOST_TRIES) before = ends->before;
        unsigned after = items[before].after;
        uint64_t start = items[before].block.start + items[before].block.bytes;
        uint64_t end = after == LIVE ? worker->base + worker->live * ROOM : items[after].block.start;
        /* A block that finds no gap goes above the others, past the end if need be. */
        if (tries == MOST_TRIES && end < start + bytes) end = start + bytes;
        if (end < start + bytes) continue;
        if (is_scattered) start += 512 * (uint64_t)below(worker, (end - start - bytes) / 512 + 1);
        items[index] = (Item){{start, bytes}, before, after};
        items[before].after = items[after].before = index;
        return items[index].block;
    }
}

static void perform(Worker *worker, const Step *step, unsigned steps) {
    for (; steps--; step++) {
        const Block *used = step->used;
        CALL(fromFrameworkFree((void *)step->freed));
        CALL(fromFrameworkMalloc((void *)used->start, used->bytes));
        for (int i = 0; i < uses; i++) CALL(fromFrameworkActivateTensor(used[i].start, used[i].bytes));
        for (int i = 0; i < uses; i++) CALL(fromFrameworkDeactivateTensor(used[i].start, used[i].bytes));
    }
}

static unsigned timed_steps(void) { return CALLS / (2 + 2 * uses); }

static void prepare(Worker *worker) {
    Item *items = all_items[worker->index];
    Step *steps = all_steps[worker->index];
    items[LIVE] = (Item){{worker->base, 0}, LIVE, LIVE};
    for (unsigned i = 0; i < worker->live; i++) {
        Block block = place(worker, i, i);
        fromFrameworkMalloc((void *)block.start, block.bytes);
    }
    for (Step *step = steps; step < steps + WARM_UP + timed_steps(); step++) {
        unsigned index = below(worker, worker->live);
        Item old = items[index];
        items[old.before].after = old.after;
        items[old.after].before = old.before;
        step->freed = old.block.start;
        step->used[0] = place(worker, index, worker->live);
        for (int i = 1; i < USES; i++) step->used[i] = items[below(worker, worker->live)].block;
    }
    perform(worker, steps, WARM_UP);
}

static void work(Worker *worker) { perform(worker, all_steps[worker->index] + WARM_UP, timed_steps()); }

int main(int count, char **arguments) {
    if (count != 4 && count != 5) return 2;
    is_scattered = !strcmp(arguments[3], "scattered");
    is_fresh = !strcmp(arguments[3], "fresh");
    uses = count == 5 ? USES : 0;
    return measure(arguments[1], arguments[2]);
}
