/* An OpenCL library that counts some calls on their way to the real one. */
#pragma once

enum spied {
  BUILDS, READS, WRITES, KERNEL_RUNS, BUFFERS, RESTRICTED_BUFFERS, QUEUES, KERNELS, KERNELS_RELEASED, SPIED
};

extern _Atomic int spy_counts[SPIED];
/* If set, runs before each counted call. */
extern void (*spy_hook)(enum spied);
/* Whether the last kernel that was enqueued has finished. */
int spy_kernel_has_finished(void);
