/* The harness. Each case runs in a process of its own, so the programs need nothing but a shell:
   they are also run on machines that have a GPU and no Rust. An argument picks cases by name. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "hpvm-rt.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) \
  ((condition) ? (void)0 \
               : (printf("%s:%d: %s is false\n", __FILE__, __LINE__, #condition), fflush(stdout), _exit(2)))

struct test_case {
  const char *name;
  void (*run)(void);
  int status;
  const char *output; /* part of what it prints, on either stream */
};
static struct test_case cases[128];
static size_t case_count;

#define CASE(name, status, output)                                         \
  static void name(void);                                                  \
  __attribute__((constructor)) static void add_##name(void) {              \
    cases[case_count++] = (struct test_case){#name, name, status, output}; \
  }                                                                        \
  static void name(void)
#define TEST(name) CASE(name, 0, "")
#define PRINTS(name, output) CASE(name, 0, output)
#define FAILS(name, output) CASE(name, 1, output)
#define NULL_IN(call, what, ...) \
  FAILS(null_##call##_##what, "ERROR: llvm_hpvm_" #call ": the " #what) { llvm_hpvm_##call(__VA_ARGS__); }

static inline char *contents(int file) {
  size_t size = lseek(file, 0, SEEK_END);
  char *text = calloc(size + 1, 1);
  CHECK(pread(file, text, size, 0) == (ssize_t)size);
  return text;
}

/* What this case has printed so far. */
static inline const char *printed(void) {
  static char *text;
  fflush(stdout);
  free(text);
  return text = contents(STDOUT_FILENO);
}

static inline pthread_t spawn(void *(*work)(void *), void *argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, work, argument) == 0);
  return thread;
}

static inline bool passes(const struct test_case *test) {
  int status, log = fileno(tmpfile());
  fflush(stdout);
  pid_t child = fork();
  if (child == 0) {
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    alarm(120); /* a hang is a failure */
    test->run();
    exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child);
  char *output = contents(log);
  bool passed = WIFEXITED(status) && WEXITSTATUS(status) == test->status && strstr(output, test->output);
  if (!passed)
    printf("FAILED %s: wait status %#x; wanted exit %d and \"%s\"\n%.2000s\n", test->name, status,
           test->status, test->output, output);
  free(output);
  return passed;
}

int main(int count, char **arguments) {
  size_t run = 0, passed = 0;
  for (size_t i = 0; i < case_count; i++)
    if (count < 2 || strstr(cases[i].name, arguments[1])) {
      run++;
      passed += passes(&cases[i]);
    }
  printf("%s: %zu of %zu passed\n", __BASE_FILE__, passed, run);
  return run == 0 || passed != run;
}
