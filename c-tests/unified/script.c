/* Runs a script of CUDA calls and framework hooks: one command a line, then decimal numbers.
 * An address is two numbers, an allocation's index and an offset; allocation 0 is null. A range is
 * an address and a size. Streams 0 and 1 are on the first device, and 2 is on the second.
 * It prints each allocation, so that a test can read the driver's log. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ulms.h>

#include "blas.h"
#include "driver_api.h"

__asm__(".pushsection .rodata\nkernels_ptx: .incbin \"kernels.ptx\"\n.byte 0\n.popsection");
extern const char kernels_ptx[];

/* Absent when the script runs without ulms. */
#pragma weak fromFrameworkMalloc
#pragma weak fromFrameworkFree
#pragma weak fromFrameworkActivateTensor
#pragma weak fromFrameworkDeactivateTensor
#define HOOK(name, ...) (fromFramework##name ? fromFramework##name(__VA_ARGS__) : (void)0)

enum { MOST_ALLOCATIONS = 1 << 16, MOST_RANGES = 64, STREAMS = 3 };

typedef struct {
    CUdeviceptr start;
    uint64_t bytes;
} Range;

static CUdeviceptr allocations[MOST_ALLOCATIONS];
static struct {
    CUstream stream;
    CUcontext context;
    CUfunction touch;
} streams[STREAMS];
static unsigned current, line_number;
static volatile uint32_t *gate;
static char *rest;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "line %u: %s\n", line_number, what);
    exit(1);
}
#define CHECK(call) require((call) == CUDA_SUCCESS, #call)

static uint64_t number(void) { return strtoull(rest, &rest, 10); }

static CUdeviceptr *allocation(void) {
    uint64_t index = number();
    require(index < MOST_ALLOCATIONS, "too many allocations");
    return &allocations[index];
}

static CUdeviceptr address(void) {
    CUdeviceptr base = *allocation();
    return base + number();
}

static Range range(void) {
    CUdeviceptr start = address();
    return (Range){start, number()};
}

static void use_stream(unsigned index) {
    require(index < STREAMS, "no such stream");
    current = index;
    if (!streams[index].stream) {
        CUmodule module;
        CHECK(cuDevicePrimaryCtxRetain(&streams[index].context, index / 2));
        CHECK(cuCtxSetCurrent(streams[index].context));
        CHECK(cuModuleLoadData(&module, kernels_ptx));
        CHECK(cuModuleGetFunction(&streams[index].touch, module, "touch"));
        CHECK(cuStreamCreate(&streams[index].stream, CU_STREAM_NON_BLOCKING));
    }
    CHECK(cuCtxSetCurrent(streams[index].context));
}

static void launch(const Range *used, unsigned count) {
    struct {
        uint64_t count;
        Range range[MOST_RANGES];
    } ranges = {.count = count};
    memcpy(ranges.range, used, count * sizeof *used);
    void *parameters[] = {&ranges};
    CHECK(cuLaunchKernel(streams[current].touch, 1, 1, 1, 1, 1, 1, 0, streams[current].stream, parameters, NULL));
}

static void launch_listed(void) {
    Range used[MOST_RANGES];
    unsigned count = 0;
    while (*rest == ' ' && count < MOST_RANGES) used[count++] = range();
    launch(used, count);
}

/* What the stand-in for cuBLAS runs: two kernels, which show only where each matrix begins. */
static void multiply(const void *a, const void *b, const void *c) {
    Range used[] = {{(CUdeviceptr)a, 1}, {(CUdeviceptr)b, 1}, {(CUdeviceptr)c, 1}};
    launch(used, 3);
    launch(used + 2, 1);
}

static void gemm(int is_batched) {
    int transa = number(), m = number(), n = number(), k = number();
    void *a = (void *)address(), *b = (void *)address(), *c = (void *)address();
    int lda = transa ? k : m, status;
    if (is_batched) {
        long long stride = strtoll(rest, &rest, 10);
        status = cublasGemmStridedBatchedEx(multiply, transa, 0, m, n, k, NULL, a, R_16F, lda, stride, b, R_16F, k, 0,
                                            NULL, c, R_32F, m, (long long)m * n, number(), LAST_BUT_ONE, LAST);
    } else {
        status = cublasSgemm_v2(multiply, transa, 0, m, n, k, NULL, a, lda, b, k, NULL, c, m);
    }
    require(status == BLAS_VERSION, "cuBLAS's status was lost");
}

static void expect_filled(Range filled, unsigned char value) {
    unsigned char *found = malloc(filled.bytes);
    CHECK(cuMemcpyDtoHAsync_v2(found, filled.start, filled.bytes, streams[current].stream));
    CHECK(cuStreamSynchronize(streams[current].stream));
    for (uint64_t i = 0; i < filled.bytes; i++) require(found[i] == value, "the contents were lost");
    free(found);
}

static void allocate(const char *how) {
    CUdeviceptr *start = allocation();
    uint64_t bytes = number();
    if (!strcmp(how, "alloc")) CHECK(cuMemAlloc_v2(start, bytes));
    else if (!strcmp(how, "alloc-async")) CHECK(cuMemAllocAsync(start, bytes, streams[current].stream));
    else CHECK(cuMemAllocManaged(start, bytes, 1));
    printf("%td %" PRIx64 " %" PRIu64 "\n", start - allocations, (uint64_t)*start, bytes);
}

static void run(const char *command) {
#define IS(name) (!strcmp(command, name))
    CUstream stream = streams[current].stream;
    if (!strncmp(command, "alloc", 5)) allocate(command);
    else if (IS("free")) CHECK(cuMemFree_v2(*allocation()));
    else if (IS("free-async")) CHECK(cuMemFreeAsync(*allocation(), stream));
    else if (IS("stream")) use_stream(number());
    else if (IS("launch")) launch_listed();
    else if (IS("sync")) CHECK(cuStreamSynchronize(stream));
    else if (IS("gemm") || IS("batched-gemm")) gemm(IS("batched-gemm"));
    else if (IS("cudnn")) require(cudnnCreate(NULL) == BLAS_VERSION, "cuDNN's status was lost");
    else if (IS("block")) {
        CHECK(cuMemHostAlloc((void **)&gate, sizeof *gate, CU_MEMHOST_DEVICEMAP));
        *gate = 0;
        CHECK(cuStreamWaitValue32_v2(stream, (CUdeviceptr)gate, 1, 0));
    } else if (IS("unblock")) *gate = 1;
    else if (IS("reset")) {
        CHECK(cuDevicePrimaryCtxReset_v2(0));
        memset(streams, 0, sizeof streams);
        use_stream(0);
    } else {
        Range given = range();
        if (IS("tensor")) HOOK(Malloc, (void *)given.start, given.bytes);
        else if (IS("drop")) HOOK(Free, (void *)given.start);
        else if (IS("activate")) HOOK(ActivateTensor, given.start, given.bytes);
        else if (IS("deactivate")) HOOK(DeactivateTensor, given.start, given.bytes);
        else if (IS("fill")) CHECK(cuMemsetD8Async(given.start, number(), given.bytes, stream));
        else if (IS("expect")) expect_filled(given, number());
        else require(0, "unknown command");
    }
}

int main(int count, char **arguments) {
    FILE *script = count == 2 ? fopen(arguments[1], "r") : NULL;
    require(script != NULL, "usage: script FILE");
    CHECK(cuInit(0));
    use_stream(0);
    char *line = NULL, command[16];
    size_t capacity = 0;
    for (int length; line_number++, getline(&line, &capacity, script) > 0;) {
        if (sscanf(line, "%15s%n", command, &length) != 1) continue;
        rest = line + length;
        run(command);
    }
    for (unsigned i = 0; i < STREAMS; i++)
        if (streams[i].stream) CHECK(cuStreamSynchronize(streams[i].stream));
    free(line);
    return fclose(script);
}
