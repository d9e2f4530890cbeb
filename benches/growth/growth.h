/* What the two growth programs share. `PROGRAM --list` names the cases with a small and a large
   input for each, and `PROGRAM CASE N` prints the nanoseconds for one operation on an input of N. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* `run` makes one round on an input of `n`, and returns how many operations that was. */
typedef struct {
  const char *name;
  long (*run)(long n);
  long small, large;
} Case;
#define CASE(name, small, large) {#name, name, small, large}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *do_nothing(void *argument) { return argument; }

static int run_case(const Case *cases, size_t count, char **arguments) {
  for (const Case *it = cases; arguments[1] && it < cases + count; it++) {
    if (!strcmp(arguments[1], "--list")) printf("%s %ld %ld\n", it->name, it->small, it->large);
    if (strcmp(arguments[1], it->name) || !arguments[2]) continue;
    /* A process that has never had a second thread skips the atomics in its locks. */
    pthread_t thread;
    pthread_create(&thread, NULL, do_nothing, NULL);
    pthread_join(thread, NULL);
    /* The runtimes print reports of their own. */
    int results = dup(STDOUT_FILENO);
    if (!freopen("/dev/null", "w", stdout)) return 1;
    alarm(10);
    long n = atol(arguments[2]), operations = 0;
    it->run(n);
    double began = now();
    do {
      /* Small rounds go in batches, so that reading the clock does not count. */
      for (int round = 0; round < (n < 1000 ? 16 : 1); round++) operations += it->run(n);
    } while (now() - began < 20e6);
    dprintf(results, "%f\n", (now() - began) / operations);
    _exit(0);
  }
  return 0;
}
