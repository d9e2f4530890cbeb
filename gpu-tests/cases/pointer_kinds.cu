// A plain CUDA program whose kernels get other pointers than plain ones into their buffers.
// Usage: pointer_kinds KIND.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>

#include <functional>
#include <map>

#include "buffers.cuh"

#define MIX(kernel, ...) kernel<<<BLOCKS, THREADS>>>(__VA_ARGS__)

constexpr int ROW = 4096;
constexpr size_t BYTES = WORDS * sizeof(unsigned);

struct Pair {
  unsigned *to, *from;
};

#pragma pack(push, 1)
struct Packed {
  char tag[3];
  Pair pair;
};
#pragma pack(pop)

__host__ __device__ unsigned *with_bits(unsigned *pointer, size_t set, size_t kept = ~0ull) {
  return (unsigned *)(((size_t)pointer & kept) | set);
}

__device__ void mix_untagged(Pair it) { mix(with_bits(it.to, 0, 0xfffffffffffc), with_bits(it.from, 0, 0xfffffffffffc)); }

template <int SHIFT> __global__ void mix_shifted(unsigned *to, unsigned *from) { mix(to + SHIFT, from + SHIFT); }
__global__ void mix_offsets(unsigned *base, long long to, long long from) { mix(base + to, base + from); }
__global__ void mix_offset_table(unsigned *base, long long *table) { mix(base + table[0], base + table[1]); }
__global__ void mix_packed(Packed it) { mix(it.pair.to, it.pair.from); }
__global__ void mix_packed_table(Packed *it) { mix(it->pair.to, it->pair.from); }
__global__ void mix_tagged(Pair it) { mix_untagged(it); }
__global__ void mix_tagged_table(Pair *it) { mix_untagged(*it); }
__global__ void mix_flipped(size_t to, size_t from) { mix((unsigned *)~to, (unsigned *)~from); }
__global__ void copy_flipped(size_t to, unsigned *from) { ((unsigned *)~to)[word()] = from[word()]; }
__global__ void write_if(Pair *table, Pair it, bool is_time) { *table = is_time ? it : Pair{}; }

__global__ void mix_table(volatile Pair *it) {
  if (it->to) mix(it->to, it->from);
}

__global__ void wait_for(volatile int *flag, int value) {
  while (*flag != value) {}
}

__global__ void update(cudaGraphDeviceNode_t node, Pair it) {
  cudaGraphKernelNodeSetParam(node, 0, &it, sizeof it);
}

static unsigned *buffers[BUFFERS], *base;
static void *table;

template <class T> T *upload(T value) {
  CHECK(cudaMemcpy(table, &value, sizeof value, cudaMemcpyHostToDevice));
  return (T *)table;
}

static Pair tagged(Pair it) { return {with_bits(it.to, 0xbeefull << 48), with_bits(it.from, 1ull << 63 | 3)}; }

// The second matrix of each batch is in another buffer than the first. Integers keep the sums exact.
static void multiply(Pair it, bool is_lt) {
  constexpr int SIDE = 256;
  static cublasHandle_t handle;
  int one = 1, zero = 0;
  long long to_input = (char *)it.from - (char *)base, to_output = it.to - (base + WORDS / 2);
  if (!handle && cublasCreate(&handle)) exit(1);
  if (!is_lt) {
    if (cublasGemmStridedBatchedEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, base, CUDA_R_8I, SIDE, to_input, base,
                                   CUDA_R_8I, SIDE, 0, &zero, base + WORDS / 2, CUDA_R_32I, SIDE, to_output, 2, CUBLAS_COMPUTE_32I,
                                   CUBLAS_GEMM_DEFAULT))
      exit(1);
    return;
  }
  auto layout = [](cudaDataType type, long long stride) {
    cublasLtMatrixLayout_t made;
    int batch = 2;
    cublasLtMatrixLayoutCreate(&made, type, SIDE, SIDE, SIDE);
    cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch);
    cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride);
    return made;
  };
  cublasLtMatmulDesc_t operation;
  cublasOperation_t transposed = CUBLAS_OP_T;
  cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32I, CUDA_R_32I);
  cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed);
  auto output = layout(CUDA_R_32I, to_output);
  if (cublasLtMatmul((cublasLtHandle_t)handle, operation, &one, base, layout(CUDA_R_8I, to_input), base, layout(CUDA_R_8I, 0), &zero,
                     base + WORDS / 2, output, base + WORDS / 2, output, nullptr, nullptr, 0, 0))
    exit(1);
}

// The same writer and reader each time; only every eighth table is not empty.
static void write_late(Pair it) {
  static int calls;
  write_if<<<1, 1>>>((Pair *)table, it, ++calls % 8 == 0);
  for (int i = 0; i < BUFFERS / 2; i++) churn<<<BLOCKS, THREADS>>>(buffers[i]);
  MIX(mix_table, (Pair *)table);
}

static void fill_pinned_late(Pair it) {
  static struct { Pair pair; volatile int flag; } *pinned;
  if (!pinned) {
    CHECK(cudaMallocHost(&pinned, sizeof *pinned));
    *pinned = {};
    // Loading a kernel waits for those that run.
    MIX(mix_table, &pinned->pair);
  }
  CHECK(cudaDeviceSynchronize());
  pinned->pair = {};
  wait_for<<<1, 1>>>(&pinned->flag, pinned->flag + 1);
  MIX(mix_table, &pinned->pair);
  pinned->pair = it;
  __sync_fetch_and_add(&pinned->flag, 1);
}

// The table is written while its targets are one block, which a framework then carves up.
static void carve_after_the_table(Pair it) {
  auto created = (void (*)(void *, size_t))dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
  static unsigned *segment;
  if (!segment) {
    CHECK(cudaMalloc(&segment, 3 * BYTES));
    CHECK(cudaMemset(segment, 1, 3 * BYTES));
    upload(Pair{segment, segment + 2 * WORDS});
    for (int i = 0; i < 3 && created; i++) created(segment + i * WORDS, BYTES);
  }
  MIX(mix_table, (Pair *)table);
  MIX(mix_shifted<0>, it.to, segment);
}

// `CUstreamMemOpAtomicReductionParams` is from CUDA 13.1, and an older driver refuses it.
static void reduce(Pair it) {
  struct {
    int operation, flags, reduction, type;
    unsigned *address;
    size_t value, unused[2];
  } add = {8, 0, 0, 14, it.to, 5};
  if (cuStreamBatchMemOp(0, 1, (CUstreamBatchMemOpParams *)&add, 0)) printf("RESULT {\"note\": \"the driver lacks it\"}\n");
}

static void update_from_the_device(Pair it) {
  static cudaGraphExec_t executable;
  static cudaLaunchAttribute updatable = {cudaLaunchAttributeDeviceUpdatableKernelNode};
  if (!executable) {
    cudaGraph_t graph;
    cudaLaunchConfig_t config = {BLOCKS, THREADS, 0, cudaStreamPerThread, &updatable, 1};
    updatable.val.deviceUpdatableKernelNode.deviceUpdatable = 1;
    CHECK(cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeRelaxed));
    CHECK(cudaLaunchKernelEx(&config, mix_tagged, Pair{base, base}));
    CHECK(cudaStreamEndCapture(config.stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphUpload(executable, 0));
  }
  update<<<1, 1>>>(updatable.val.deviceUpdatableKernelNode.devNode, it);
  for (int i = 0; i < BUFFERS / 2; i++) churn<<<BLOCKS, THREADS>>>(buffers[i]);
  CHECK(cudaGraphLaunch(executable, 0));
}

// No launch ever names the fresh buffer, whose page is mapped for its neighbour's sake.
static void write_to_a_mapped_page(Pair it) {
  unsigned *used, *spacer, *fresh;
  do {
    for (unsigned **buffer : {&used, &spacer, &fresh}) CHECK(cudaMalloc(buffer, 1 << 17));
  } while ((size_t)used >> 21 != (size_t)fresh >> 21);
  CHECK(cudaMemset(used, 1, 1 << 17));
  copy_flipped<<<64, THREADS>>>(~(size_t)fresh, used);
  CHECK(cudaDeviceSynchronize());
  for (int i = 0; i < BUFFERS; i++) churn<<<BLOCKS, THREADS>>>(buffers[i]);
  mix_shifted<0><<<64, THREADS>>>(it.to, fresh);
}

int main(int, char **argv) {
  const std::map<std::string, std::function<void(Pair)>> kinds = {
      {"one-based", [](Pair it) { MIX(mix_shifted<1>, it.to - 1, it.from - 1); }},
      {"two-dimensional", [](Pair it) { MIX(mix_shifted<ROW + 1>, it.to - ROW - 1, it.from - ROW - 1); }},
      {"end", [](Pair it) { MIX(mix_shifted<-WORDS>, it.to + WORDS, it.from + WORDS); }},
      {"offset", [](Pair it) { MIX(mix_offsets, base, it.to - base, it.from - base); }},
      {"offset-table", [](Pair it) { MIX(mix_offset_table, base, &upload(longlong2{it.to - base, it.from - base})->x); }},
      {"gemm", [](Pair it) { multiply(it, false); }},
      {"gemm-lt", [](Pair it) { multiply(it, true); }},
      {"packed", [](Pair it) { MIX(mix_packed, Packed{"ab", it}); }},
      {"packed-table", [](Pair it) { MIX(mix_packed_table, upload(Packed{"ab", it})); }},
      {"tagged", [](Pair it) { MIX(mix_tagged, tagged(it)); }},
      {"tagged-table", [](Pair it) { MIX(mix_tagged_table, upload(tagged(it))); }},
      {"late-writer", write_late},
      {"late-pinned", fill_pinned_late},
      {"carved", carve_after_the_table},
      {"reduction", reduce},
      {"updated-node", update_from_the_device},
      {"unseen-write", write_to_a_mapped_page},
      {"flipped", [](Pair it) { MIX(mix_flipped, ~(size_t)it.to, ~(size_t)it.from); }},
  };
  CHECK(cudaMalloc(&table, 4096));
  CHECK(cudaMalloc(&base, BYTES));
  MIX(fill, base, BUFFERS);
  for (int i = 0; i < BUFFERS; i++) {
    CHECK(cudaMalloc(&buffers[i], BYTES));
    MIX(fill, buffers[i], i);
  }
  run_rounds(buffers, [&](int to, int from) { kinds.at(argv[1])({buffers[to], buffers[from]}); });
}
