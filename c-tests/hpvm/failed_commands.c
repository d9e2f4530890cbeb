/* A command that the device terminates must end the program, though clFinish reports nothing. */
#include "kernels.h"

#include "spy.h"

enum { SMALL = 256, LARGE = 1 << 20, ALL_COMMANDS_RAN = 3 };
static int data[LARGE];

/* Runs `work` in one process for each of its commands, and fails that command. Returns how many ended
   their process. */
static int fail_each_command_of(void (*work)(void)) {
  spy_on_runtime();
  llvm_hpvm_track_mem(data, sizeof data);
  int ended = 0;
  for (spy_doomed = 1;; spy_doomed++) {
    size_t before = strlen(printed());
    int status;
    if (fork() == 0) {
      work();
      if (spy_commands < spy_doomed) exit(ALL_COMMANDS_RAN);
      /* A transfer can do without the staging memory that it failed to map. */
      CHECK(spy_failed == MAPS && spy_shares_host_memory == 0);
      exit(0);
    }
    CHECK(wait(&status) > 0 && WIFEXITED(status));
    if (WEXITSTATUS(status) == ALL_COMMANDS_RAN) return ended;
    if (WEXITSTATUS(status) == 0) continue;
    CHECK(WEXITSTATUS(status) == 1 && strstr(printed() + before, "\nErrorCode: CL_DEVICE_NOT_AVAILABLE\n"));
    ended++;
  }
}

static void small_transfers_and_kernels(void) {
  void *add = launch(SMALL_KERNELS, "add"), *describe = launch(SMALL_KERNELS, "describe"), *fields[2];
  bind(add, 0, data, SMALL, IN);                              /* a write */
  bind(add, 0, data, 2 * SMALL, OUT);                         /* a copy and a fill */
  llvm_hpvm_request_mem(data, sizeof data);                   /* a read */
  describe_on_device(describe, 3, fields);                    /* a kernel, and a read for each field */
  llvm_hpvm_ocl_getOutput(add, &(int64_t){0}, fields[0], 8); /* a read */
}

TEST(any_small_command) {
  CHECK(fail_each_command_of(small_transfers_and_kernels) == 8);
  CHECK(strstr(printed(), "ERROR: Failure to copy memory to device\n"));
  CHECK(strstr(printed(), "ERROR: [request mem] Failure to read output\n"));
  CHECK(strstr(printed(), "ERROR: Failure to enqueue kernel\n"));
  CHECK(strstr(printed(), "ERROR: [getOutput] Failure to read output\n"));
}

static void large_round_trip(void) {
  for (int i = 0; i < LARGE; i++) data[i] = i;
  bind(launch(SMALL_KERNELS, "add"), 0, data, sizeof data, IN);
  memset(data, 0, sizeof data);
  llvm_hpvm_request_mem(data, sizeof data);
  for (int i = 0; i < LARGE; i++) CHECK(data[i] == i);
}

/* With one core, each way is one command. */
TEST(any_command_of_a_staged_transfer) {
  spy_shares_host_memory = 0;
  CHECK(fail_each_command_of(large_round_trip) >= 2);
}

TEST(any_command_of_a_mapped_transfer) {
  spy_shares_host_memory = 1;
  CHECK(fail_each_command_of(large_round_trip) >= 2);
}
