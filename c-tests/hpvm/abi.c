/* Every signature and layout, written out again as compiled programs expect them. */
#include "check.h"

typedef void *P;
typedef unsigned u32;
typedef uint64_t u64;
typedef struct hpvm_Timer Timer;
typedef struct hpvm_TimerSet Set;
typedef enum hpvm_TimerID Id;

#define SYMBOLS(X)                                                              \
  X(void, llvm_hpvm_cpu_dstack_push, u32, u64, u64, u64, u64, u64, u64)         \
  X(void, llvm_hpvm_cpu_dstack_pop, void)                                       \
  X(u64, llvm_hpvm_cpu_getDimLimit, u32, u32)                                   \
  X(u64, llvm_hpvm_cpu_getDimInstance, u32, u32)                                \
  X(void, llvm_hpvm_track_mem, P, size_t)                                       \
  X(void, llvm_hpvm_untrack_mem, P)                                             \
  X(P, llvm_hpvm_request_mem, P, size_t)                                        \
  X(P, llvm_hpvm_cpu_argument_ptr, P, size_t)                                   \
  X(P, llvm_hpvm_cpu_launch, P (*)(P), P)                                       \
  X(void, llvm_hpvm_cpu_wait, P)                                                \
  X(P, llvm_hpvm_ocl_initContext, int)                                          \
  X(P, llvm_hpvm_ocl_launch, const char *, const char *)                        \
  X(void, llvm_hpvm_ocl_argument_scalar, P, P, int, size_t)                     \
  X(void, llvm_hpvm_ocl_argument_shared, P, int, size_t)                        \
  X(P, llvm_hpvm_ocl_argument_ptr, P, P, int, size_t, bool, bool)               \
  X(P, llvm_hpvm_ocl_output_ptr, P, int, size_t)                                \
  X(P, llvm_hpvm_ocl_executeNode, P, u32, const size_t *, const size_t *)       \
  X(void, llvm_hpvm_ocl_wait, P)                                                \
  X(P, llvm_hpvm_ocl_getOutput, P, P, P, size_t)                                \
  X(void, llvm_hpvm_ocl_free, P)                                                \
  X(void, llvm_hpvm_ocl_clearContext, P)                                        \
  X(P, llvm_hpvm_streamLaunch, void (*)(P, P), P)                               \
  X(void, llvm_hpvm_streamPush, P, P)                                           \
  X(P, llvm_hpvm_streamPop, P)                                                  \
  X(void, llvm_hpvm_streamWait, P)                                              \
  X(P, llvm_hpvm_createBindInBuffer, P, u64, u32)                               \
  X(P, llvm_hpvm_createBindOutBuffer, P, u64)                                   \
  X(P, llvm_hpvm_createEdgeBuffer, P, u64)                                      \
  X(P, llvm_hpvm_createLastInputBuffer, P, u64)                                 \
  X(void, llvm_hpvm_bufferPush, P, u64)                                         \
  X(u64, llvm_hpvm_bufferPop, P)                                                \
  X(void, llvm_hpvm_createThread, P, P (*)(P), P)                               \
  X(void, llvm_hpvm_freeThreads, P)                                             \
  X(void, llvm_hpvm_freeBuffers, P)                                             \
  X(P, llvm_hpvm_initializeTimerSet, void)                                      \
  X(void, llvm_hpvm_switchToTimer, P *, Id)                                     \
  X(void, llvm_hpvm_printTimerSet, P *, char *)                                 \
  X(void, hpvm_ResetTimer, Timer *)                                             \
  X(void, hpvm_StartTimer, Timer *)                                             \
  X(void, hpvm_StopTimer, Timer *)                                              \
  X(double, hpvm_GetElapsedTime, Timer *)                                       \
  X(void, hpvm_InitializeTimerSet, Set *)                                       \
  X(void, hpvm_PrintTimerSet, Set *)                                            \
  X(void, hpvm_DestroyTimerSet, Set *)                                          \
  X(void, hpvm_SwitchToTimer, Set *, Id)                                        \
  X(void, hpvm_AddSubTimer, Set *, char *, Id)                                  \
  X(void, hpvm_SwitchToSubTimer, Set *, char *, Id)

#define SIGNATURE(result, name, ...) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
SYMBOLS(SIGNATURE)

#define SIZE(type, size) _Static_assert(sizeof(struct type) == size && _Alignof(struct type) == 8, #type)
#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
SIZE(hpvm_Timer, 24);
AT(hpvm_Timer, state, 0);
AT(hpvm_Timer, elapsed, 8);
AT(hpvm_Timer, init, 16);
SIZE(hpvm_SubTimer, 40);
AT(hpvm_SubTimer, label, 0);
AT(hpvm_SubTimer, timer, 8);
AT(hpvm_SubTimer, next, 32);
SIZE(hpvm_SubTimerList, 16);
AT(hpvm_SubTimerList, current, 0);
AT(hpvm_SubTimerList, subtimer_list, 8);
SIZE(hpvm_async_time_marker_list, 32);
AT(hpvm_async_time_marker_list, label, 0);
AT(hpvm_async_time_marker_list, timerID, 8);
AT(hpvm_async_time_marker_list, marker, 16);
AT(hpvm_async_time_marker_list, next, 24);
SIZE(hpvm_TimerSet, 800);
AT(hpvm_TimerSet, current, 0);
AT(hpvm_TimerSet, async_markers, 8);
AT(hpvm_TimerSet, async_begin, 16);
AT(hpvm_TimerSet, wall_begin, 24);
AT(hpvm_TimerSet, timers, 32);
AT(hpvm_TimerSet, sub_timer_list, 608);
_Static_assert(sizeof(Id) == 4 && hpvm_TimerID_COMPUTATION == 21 && hpvm_TimerID_LAST == 24, "ids");
_Static_assert(hpvm_Timer_RUNNING == 1 && hpvm_GPU_TARGET == 2, "states and targets");

#define ADDRESS(result, name, ...) (void (*)(void))name,
void (*volatile addresses[])(void) = {SYMBOLS(ADDRESS)};

TEST(all_47_symbols_link) {
  CHECK(COUNT(addresses) == 47);
  for (size_t i = 0; i < COUNT(addresses); i++) CHECK(addresses[i]);
}

TEST(the_library_writes_exactly_one_timer_set) {
  struct {
    Set set;
    unsigned char after;
  } memory;
  memset(&memory, 0xff, sizeof memory);
  hpvm_InitializeTimerSet(&memory.set);
  CHECK(!memory.set.sub_timer_list[23] && !memory.set.timers[23].elapsed && memory.after == 0xff);
}
