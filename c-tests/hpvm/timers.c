/* Timers. The checks are sums and lower bounds, so a slow machine cannot fail them. */
#include "check.h"

#include <regex.h>

enum { MILLISECOND = 1000000 };
static struct hpvm_TimerSet set;
#define ELAPSED(category) set.timers[hpvm_TimerID_##category].elapsed

static bool has_printed(const char *pattern) {
  regex_t regex;
  CHECK(regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB) == 0);
  bool found = regexec(&regex, printed(), 0, NULL, 0) == 0;
  regfree(&regex);
  return found;
}

TEST(a_timer_adds_up_its_runs) {
  struct hpvm_Timer timer;
  hpvm_ResetTimer(&timer);
  for (unsigned run = 1; run <= 2; run++) {
    hpvm_StartTimer(&timer);
    usleep(1000);
    hpvm_StartTimer(&timer);
    CHECK(timer.state == hpvm_Timer_RUNNING);
    hpvm_StopTimer(&timer);
    CHECK(timer.state == hpvm_Timer_STOPPED && timer.elapsed >= run * MILLISECOND);
  }
  double seconds = timer.elapsed / 1e9;
  hpvm_StopTimer(&timer);
  CHECK(hpvm_GetElapsedTime(&timer) == seconds && !*printed());
}

TEST(subtimers_divide_their_category) {
  char label[] = "read";
  hpvm_InitializeTimerSet(&set);
  hpvm_AddSubTimer(&set, label, hpvm_TimerID_IO);
  label[0] = 'l';
  hpvm_AddSubTimer(&set, label, hpvm_TimerID_IO);
  struct hpvm_SubTimerList *list = set.sub_timer_list[hpvm_TimerID_IO];
  struct hpvm_SubTimer *read = list->subtimer_list, *lead = read->next;
  CHECK(!strcmp(read->label, "read") && !lead->next);
  hpvm_SwitchToSubTimer(&set, "read", hpvm_TimerID_IO);
  usleep(1000);
  hpvm_SwitchToSubTimer(&set, "lead", hpvm_TimerID_IO);
  CHECK(list->current == lead && set.current == hpvm_TimerID_IO);
  hpvm_SwitchToTimer(&set, hpvm_TimerID_NONE);
  CHECK(read->timer.elapsed >= MILLISECOND && read->timer.elapsed + lead->timer.elapsed == ELAPSED(IO));

  /* A subtimer that has stopped draws no warning, and a category may have no subtimers. */
  hpvm_SwitchToTimer(&set, hpvm_TimerID_IO);
  hpvm_SwitchToSubTimer(&set, "read", hpvm_TimerID_COMPUTE);
  CHECK(set.timers[hpvm_TimerID_COMPUTE].state == hpvm_Timer_RUNNING && !*printed());
  hpvm_DestroyTimerSet(&set);
}

TEST(many_subtimers_keep_their_order_and_their_addresses) {
  enum { MANY = 1000 };
  static char label[MANY + 1];
  hpvm_InitializeTimerSet(&set);
  hpvm_AddSubTimer(&set, label, hpvm_TimerID_IO);
  hpvm_SwitchToSubTimer(&set, label, hpvm_TimerID_IO);
  struct hpvm_SubTimer *subtimer = set.sub_timer_list[hpvm_TimerID_IO]->current;
  for (int i = 1; i < MANY; i++) hpvm_AddSubTimer(&set, strcat(label, "x"), hpvm_TimerID_IO);
  CHECK(subtimer == set.sub_timer_list[hpvm_TimerID_IO]->subtimer_list && subtimer->timer.state == hpvm_Timer_RUNNING);
  for (size_t i = 0; i < MANY; i++, subtimer = subtimer->next) CHECK(strlen(subtimer->label) == i);
  CHECK(!subtimer);
  hpvm_DestroyTimerSet(&set);
  CHECK(set.timers[hpvm_TimerID_IO].state == hpvm_Timer_STOPPED && !set.sub_timer_list[hpvm_TimerID_IO]);
}

TEST(markers_charge_device_time_with_no_queue) {
  hpvm_InitializeTimerSet(&set);
  hpvm_AddSubTimer(&set, "blur", hpvm_TimerID_KERNEL);
  hpvm_SwitchToSubTimer(&set, "blur", hpvm_TimerID_KERNEL);
  CHECK(set.async_markers->timerID == hpvm_TimerID_KERNEL && !strcmp(set.async_markers->label, "blur"));
  CHECK(set.async_begin >= set.wall_begin && !set.async_markers->next);
  usleep(1000);
  hpvm_SwitchToTimer(&set, hpvm_TimerID_COPY_ASYNC);
  usleep(1000);
  hpvm_SwitchToTimer(&set, hpvm_TimerID_NONE);
  CHECK(set.async_markers->timerID == hpvm_TimerID_LAST);
  CHECK(ELAPSED(KERNEL) >= MILLISECOND && ELAPSED(COPY_ASYNC) >= MILLISECOND);
  CHECK(set.sub_timer_list[hpvm_TimerID_KERNEL]->subtimer_list->timer.elapsed == ELAPSED(KERNEL));
  CHECK(ELAPSED(OVERLAP) == ELAPSED(KERNEL) + ELAPSED(COPY_ASYNC) && ELAPSED(DRIVER) == ELAPSED(OVERLAP));
  hpvm_PrintTimerSet(&set);
  CHECK(has_printed("^IO .*\nCPU/Kernel Overlap: [0-9.]+\nTimer Wall Time: [0-9.]+\n$"));
  hpvm_DestroyTimerSet(&set);
}

TEST(the_report_has_the_original_format) {
  const char *names[] = {"IO",          "Kernel",      "Copy",           "Driver",   "Copy Async",  "Compute",
                         "Overlap",     "Init_Ctx",    "Clear_Ctx",      "Copy_Scalar", "Copy_Ptr", "Mem_Free",
                         "Read_Output", "Setup",       "Mem_Track",      "Mem_Untrack", "Misc",     "Pthread_Create",
                         "Arg_Pack",    "Arg_Unpack",  "Computation",    "Output_Pack", "Output_Unpack"};
  char expected[2000], *end = expected;
  void *slot = &set;
  hpvm_InitializeTimerSet(&set);
  hpvm_AddSubTimer(&set, "caf\xe9", hpvm_TimerID_COPY);
  end += sprintf(end, "Printing HPVM Timer: Anonymous\n");
  for (int id = 1; id < hpvm_TimerID_LAST; id++) {
    set.timers[id].elapsed = id == hpvm_TimerID_OVERLAP ? 0 : id * 1234567891ull;
    end += sprintf(end, "%-20s: %.9f\n", names[id - 1], set.timers[id].elapsed / 1e9);
    if (id == hpvm_TimerID_COPY) end += sprintf(end, " -%-20s: %.9f\n", "caf\xe9", 0.0);
  }
  end += sprintf(end, "Timer Wall Time: ");
  llvm_hpvm_printTimerSet(&slot, NULL);
  CHECK(!strncmp(printed(), expected, end - expected));
  hpvm_DestroyTimerSet(&set);
}

static unsigned long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

TEST(wall_time_keeps_its_nanoseconds) {
  unsigned long long seconds, fraction;
  hpvm_InitializeTimerSet(&set);
  set.wall_begin = 0;
  unsigned long long before = now();
  hpvm_PrintTimerSet(&set);
  unsigned long long after = now();
  CHECK(sscanf(strstr(printed(), "Wall"), "Wall Time: %llu.%llu", &seconds, &fraction) == 2);
  CHECK(before <= seconds * 1000000000 + fraction && seconds * 1000000000 + fraction <= after);
}

static void *switch_often(void *slot) {
  for (int i = 0; i < 20000; i++)
    llvm_hpvm_switchToTimer(slot, i % 2 ? hpvm_TimerID_KERNEL : hpvm_TimerID_ARG_PACK);
  return NULL;
}

TEST(stages_switch_one_set_together) {
  void *slot = llvm_hpvm_initializeTimerSet();
  llvm_hpvm_printTimerSet(&slot, "CPU_Timer");
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) threads[i] = spawn(switch_often, &slot);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  llvm_hpvm_switchToTimer(&slot, hpvm_TimerID_NONE);
  set = *(struct hpvm_TimerSet *)slot;
  CHECK(ELAPSED(KERNEL) > 0 && ELAPSED(ARG_PACK) > 0 && ELAPSED(DRIVER) == ELAPSED(KERNEL));
  CHECK(ELAPSED(KERNEL) + ELAPSED(ARG_PACK) <= now() - set.wall_begin);
  CHECK(has_printed("^Printing HPVM Timer: CPU_Timer\nIO {18}: 0.000000000\n"));
  hpvm_DestroyTimerSet(slot);
  free(slot);
}

PRINTS(a_switch_before_the_set_is_made, "llvm_hpvm_switchToTimer: the timer set is null") {
  void *slot = NULL;
  llvm_hpvm_switchToTimer(&slot, hpvm_TimerID_IO);
}
FAILS(a_category_too_far, "ERROR: hpvm_SwitchToTimer: timer 24 is out of range") {
  hpvm_SwitchToTimer(&set, hpvm_TimerID_LAST);
}
FAILS(a_negative_category, "timer -1 is out of range") { hpvm_AddSubTimer(&set, "x", -1); }
FAILS(a_null_label, "hpvm_AddSubTimer: the label is null") { hpvm_AddSubTimer(&set, NULL, 1); }
FAILS(a_null_timer, "hpvm_StartTimer: the timer is null") { hpvm_StartTimer(NULL); }
FAILS(a_null_set, "hpvm_PrintTimerSet: the timer set is null") { hpvm_PrintTimerSet(NULL); }
NULL_IN(switchToTimer, timer, NULL, 1)
NULL_IN(printTimerSet, timer, NULL, NULL)
