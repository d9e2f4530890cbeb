/* The hooks, in patterns other than those of benches/hooks/calls.c. An operation is one call. */
#include "growth.h"

#include <ulms.h>

static const uint64_t BASE = 0x7e0000000000;

static void allocate(uint64_t offset, uint64_t bytes) { fromFrameworkMalloc((void *)(BASE + offset), bytes); }
static void release(uint64_t offset) { fromFrameworkFree((void *)(BASE + offset)); }
static void activate(uint64_t offset, uint64_t bytes) { fromFrameworkActivateTensor(BASE + offset, bytes); }
static void deactivate(uint64_t offset, uint64_t bytes) { fromFrameworkDeactivateTensor(BASE + offset, bytes); }
static void use(uint64_t offset, uint64_t bytes) { activate(offset, bytes), deactivate(offset, bytes); }

static long same_blocks(long n) {
  for (long i = 0; i < n; i++) allocate(i * 3072, 3072);
  for (long i = 0; i < n; i++) release(i * 3072);
  return 2 * n;
}

/* Each round cuts the same memory at other places, as when the batch's shape changes. */
static long recut_blocks(long n) {
  static uint64_t round;
  uint64_t bytes = 512 * (5 + round++ % 7);
  for (long i = 0; i < n; i++) allocate(i * bytes, bytes);
  for (long i = 0; i < n; i++) release(i * bytes);
  return 2 * n;
}

static long small_then_whole(long n) {
  same_blocks(n);
  allocate(0, n * 3072), release(0);
  return 2 * n + 2;
}

/* A cache that gains a row with each token. */
static long growing_view(long n) {
  for (long i = 1; i <= n; i++) use(0, i * 256);
  return 2 * n;
}

static long sliding_view(long n) {
  for (long i = 0; i < n; i++) use(i * 256, n * 256);
  return 2 * n;
}

/* The parameters of a model, alone and as the one buffer that holds them. */
static long parts_and_whole(long n) {
  for (long i = 0; i < n; i++) use(i * 1024, 1024), use(0, n * 1024);
  return 4 * n;
}

static long all_active(long n) {
  for (long i = 0; i < n; i++) activate(i * 40960, 40960);
  for (long i = 0; i < n; i++) deactivate(i * 40960, 40960);
  return 2 * n;
}

static long unmatched(long n) {
  for (long i = 0; i < n; i++) release(i * 512), deactivate(i * 512, 512);
  return 2 * n;
}

static long without_effect(long n) {
  for (long i = 0; i < n; i++) {
    fromFrameworkEnterFunction();
    fromFrameworkTouchTensor(BASE + i * 512, 512);
    fromFrameworkExitFunction();
  }
  return 3 * n;
}

int main(int count, char **arguments) {
  static const Case cases[] = {
      CASE(same_blocks, 300, 300000),  CASE(recut_blocks, 300, 300000), CASE(small_then_whole, 300, 300000),
      CASE(growing_view, 300, 30000),  CASE(sliding_view, 300, 30000),  CASE(parts_and_whole, 300, 300000),
      CASE(all_active, 300, 300000),   CASE(unmatched, 300, 300000),    CASE(without_effect, 300, 300000),
  };
  (void)count;
  return run_case(cases, sizeof cases / sizeof *cases, arguments);
}
