/* An OpenCL library that counts some calls on their way to the real one, and can fail a command. */
#pragma once

enum spied {
  BUILDS, READS, WRITES, KERNEL_RUNS, BUFFERS, RESTRICTED_BUFFERS, QUEUES, KERNELS, KERNELS_RELEASED,
  COPIES, FILLS, MAPS, UNMAPS, SPIED
};

extern _Atomic int spy_counts[SPIED];
/* If set, runs before each counted call. */
extern void (*spy_hook)(enum spied);
/* How many commands have been enqueued. */
extern _Atomic int spy_commands;
/* The command of this number, counting from 1, ends with CL_DEVICE_NOT_AVAILABLE. As the
   specification allows, only its event says so. `spy_failed` is then its kind. */
extern int spy_doomed;
extern enum spied spy_failed;
/* If 0 or 1, replaces the device's answer to whether it shares the host's memory. */
extern int spy_shares_host_memory;
/* Has the runtime load this library as its OpenCL. */
void spy_on_runtime(void);
/* Whether the last kernel that was enqueued has finished. */
int spy_kernel_has_finished(void);
