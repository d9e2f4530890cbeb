/* What the cases share. They are ordinary CUDA programs, right with or without ulms, and sized to
 * page under a budget of 32 MiB. */
#pragma once
#define _GNU_SOURCE

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver_api.h"

#define MIB ((size_t)1 << 20)
#define BUDGET (32 * MIB)
/* The usual size of a tensor. */
#define PIECE (4 * MIB)
#define GRID 16, 1, 1, 256, 1, 1, 0

/* `client --list` prints each case's name and traits, which tell the runners what to expect:
 *   pages      pages something out under the budget
 *   hidden     fails if hidden pointers are not protected
 *   alone      needs a process of its own
 *   bare       is called before CUDA is set up, and alone
 *   extra      needs libraries/extras.c on the simulated driver, and has a test of its own
 *   special    is run only by a test that names it */
#define CASE(topic, name, traits) \
    static void topic##_##name(void); \
    __attribute__((constructor)) static void add_##topic##_##name(void) { add_case(#topic "/" #name, traits, topic##_##name); } \
    static void topic##_##name(void)
void add_case(const char *name, const char *traits, void (*run)(void));
/* Runs a case in a new process, with `input` on its standard input. */
pid_t start_case(const char *name, const void *input, size_t bytes);
/* Waits for a child, which must not die by a signal. */
int exit_status_of(pid_t child);

enum { EXIT_WRONG = 1, EXIT_CUDA_ERROR = 3, EXIT_SKIPPED = 77 };
#define REQUIRE(condition) require(condition, #condition, __FILE__, __LINE__)
#define EXPECT(status, call) expect_status(status, call, #call, __FILE__, __LINE__)
#define CHECK(call) EXPECT(CUDA_SUCCESS, call)
void require(bool holds, const char *text, const char *file, int line);
void expect_status(CUresult wanted, CUresult found, const char *text, const char *file, int line);

/* The driver functions that the helpers call. A case may find them in another way. */
extern struct Api {
    __typeof__(cuMemAlloc_v2) *allocate;
    __typeof__(cuMemFree_v2) *free;
    __typeof__(cuLaunchKernel) *launch;
    __typeof__(cuMemcpyDtoHAsync_v2) *download;
    __typeof__(cuStreamSynchronize) *synchronize;
} api;

/* A context with the kernels loaded, and two non-blocking streams. */
typedef struct {
    CUcontext context;
    CUmodule module;
    CUstream stream, side;
    CUdeviceptr ballast[12];
} Gpu;
extern _Thread_local Gpu *gpu;
extern const char kernels_ptx[];

Gpu *enter(CUcontext context);
Gpu *enter_device(CUdevice device);
void use_gpu(Gpu *other);
/* Checks the ballast, and frees all that `enter` made. */
void leave(void);
/* Ends the process as skipped unless there are two devices that can be peers. */
void need_two_devices(void);
/* A counter of the simulated driver, or zero on a real one. */
uint64_t driver_counter(const char *name);

/* With CLIENT_SPARSE set, fills leave every second word zero. */
#define IS_SPARSE (getenv("CLIENT_SPARSE") != NULL)
CUfunction kernel(const char *name);
#define LAUNCH(function, stream, ...) CHECK(api.launch(function, GRID, stream, (void *[]){__VA_ARGS__}, NULL))
void pause_stream(CUstream stream, uint64_t milliseconds);
/* Makes `later` wait for what is in `earlier` now. */
void order(CUstream earlier, CUstream later);
/* Reads more than the budget of other memory, so that everything else has to leave the device. */
void crowd_out(CUstream stream);
/* A thread that does so several times in `gpu->side`. */
pthread_t start_paging_on_the_side(void);
/* Pinned host memory that kernels can use. */
void *pinned(size_t bytes);

/* Device memory, and a host copy of what it should hold. */
typedef struct {
    CUdeviceptr address;
    uint64_t count;
    uint32_t *expected;
} Tensor;

typedef struct {
    CUdeviceptr target, first, second;
    uint64_t count;
} Operands;

/* Over memory that the caller allocated. */
Tensor tensor_at(CUdeviceptr address, size_t bytes);
Tensor tensor(size_t bytes);
/* Filled with a pattern of its own, in `gpu->stream`. */
Tensor filled(size_t bytes);
Tensor slice(Tensor whole, size_t offset, size_t bytes);
Operands operands(Tensor target, Tensor first, Tensor second);
void expect_fill(Tensor target, uint32_t seed);
void expect_mix(Tensor target, Tensor first, Tensor second);
void fill(Tensor target, CUstream stream);
void mix(Tensor target, Tensor first, Tensor second, CUstream stream);
/* The same two, through pointers that nothing can see. */
void fill_unseen(Tensor target, CUstream stream);
void mix_unseen(Tensor target, Tensor first, Tensor second, CUstream stream);
/* Compares every word, after the work in `stream` and no other. */
#define VERIFY(tensor, stream) verify(tensor, stream, __FILE__, __LINE__)
void verify(Tensor tensor, CUstream stream, const char *file, int line);
#define COMPARE(tensor, found) compare(tensor, found, __FILE__, __LINE__)
void compare(Tensor tensor, const uint32_t *found, const char *file, int line);
void release(Tensor tensor);
/* Verifies in `gpu->stream`, then releases. */
#define FINISH(tensor) (VERIFY(tensor, gpu->stream), release(tensor))

/* Fills the tensors, mixes each with two others for some rounds, and verifies them. */
typedef void Mixer(Operands *operands, CUstream stream);
Mixer launch_mix;
void train(const Tensor *tensors, int count, int rounds, Mixer *mixer, CUstream stream);
/* The same on one and a half budgets of its own tensors. */
void oversubscribe(Mixer *mixer, CUstream stream);

/* Reserves addresses, maps new memory of the current kind under them, and undoes both. */
CUmemAllocationProp on_device(CUdevice device);
CUdeviceptr reserve(size_t bytes);
void allow(CUdeviceptr address, size_t bytes, CUdevice device);
CUmemHandle map_new(CUdeviceptr address, size_t bytes, CUmemAllocationProp properties);
void unmap_and_release(CUdeviceptr address, size_t bytes, CUmemHandle handle);
