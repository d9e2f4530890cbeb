// A plain CUDA program whose kernels reach memory that their arguments do not show.
// Usage: pointer_tables KIND. Each table is built at the start, long before its first use.
#include <cstdio>
#include <cstdlib>
#include <string>

#define CHECK(call)                                                  \
  do {                                                               \
    if (cudaError_t status = (call)) {                               \
      fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(status));  \
      exit(1);                                                       \
    }                                                                \
  } while (0)

constexpr int BUFFERS = 40, WORDS = 8 << 20, THREADS = 256, BLOCKS = WORDS / THREADS;

__constant__ unsigned *constant_table[BUFFERS];
__device__ unsigned *device_table[BUFFERS];

__device__ unsigned word() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ void mix(unsigned *to, const unsigned *from) { to[word()] = to[word()] * 3 + from[word()]; }

__global__ void fill(unsigned *buffer, unsigned seed) { buffer[word()] = word() * 2654435761u + seed; }
__global__ void churn(unsigned *buffer) { buffer[word()] += buffer[word()] >> 7; }
__global__ void write_table(unsigned **table, int slot, unsigned *buffer) { table[slot] = buffer; }
__global__ void write_variable(int slot, unsigned *buffer) { device_table[slot] = buffer; }
__global__ void mix_table(unsigned **table, int to, int from) { mix(table[to], table[from]); }
__global__ void mix_constant(int to, int from) { mix(constant_table[to], constant_table[from]); }
__global__ void mix_variable(int to, int from) { mix(device_table[to], device_table[from]); }

__global__ void mix_texture(unsigned *to, cudaTextureObject_t from) {
  to[word()] = to[word()] * 3 + tex1Dfetch<unsigned>(from, word());
}

__global__ void add_up(const unsigned *buffer, unsigned long long *total) {
  unsigned long long sum = 0;
  for (int i = word(); i < WORDS; i += gridDim.x * blockDim.x) sum += buffer[i] * (i + 1ull);
  atomicAdd(total, sum);
}

static cudaTextureObject_t texture_of(unsigned *buffer) {
  cudaResourceDesc resource = {};
  resource.resType = cudaResourceTypeLinear;
  resource.res.linear.devPtr = buffer;
  resource.res.linear.desc = cudaCreateChannelDesc<unsigned>();
  resource.res.linear.sizeInBytes = WORDS * sizeof(unsigned);
  cudaTextureDesc reading = {};
  cudaTextureObject_t texture;
  CHECK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));
  return texture;
}

int main(int, char **argv) {
  const std::string kind = argv[1];
  unsigned *buffers[BUFFERS], **table;
  cudaTextureObject_t textures[BUFFERS];
  CHECK(kind == "pinned" ? cudaMallocHost(&table, sizeof buffers) : cudaMalloc(&table, sizeof buffers));
  for (int i = 0; i < BUFFERS; i++) {
    CHECK(cudaMalloc(&buffers[i], WORDS * sizeof(unsigned)));
    fill<<<BLOCKS, THREADS>>>(buffers[i], i);
    if (kind == "pinned") table[i] = buffers[i];
    if (kind == "written") write_table<<<1, 1>>>(table, i, buffers[i]);
    if (kind == "variable") write_variable<<<1, 1>>>(i, buffers[i]);
    if (kind == "texture" && i % 5 == 0) textures[i] = texture_of(buffers[i]);
  }
  if (kind == "uploaded") CHECK(cudaMemcpy(table, buffers, sizeof buffers, cudaMemcpyHostToDevice));
  if (kind == "constant") CHECK(cudaMemcpyToSymbol(constant_table, buffers, sizeof buffers));

  for (int round = 0; round < 5; round++) {
    for (int i = 0; i < BUFFERS; i++) {
      churn<<<BLOCKS, THREADS>>>(buffers[i]);
      if (round == 0 || i % 5) continue;
      // Far from the buffer just used, and different in each round.
      int to = (i + 11 + round * 5) % BUFFERS, from = (i + 20) % BUFFERS;
      if (kind == "constant") mix_constant<<<BLOCKS, THREADS>>>(to, from);
      else if (kind == "variable") mix_variable<<<BLOCKS, THREADS>>>(to, from);
      else if (kind == "texture") mix_texture<<<BLOCKS, THREADS>>>(buffers[to], textures[from]);
      else mix_table<<<BLOCKS, THREADS>>>(table, to, from);
    }
  }

  unsigned long long *total, result;
  CHECK(cudaMalloc(&total, sizeof result));
  CHECK(cudaMemset(total, 0, sizeof result));
  for (unsigned *buffer : buffers) add_up<<<256, THREADS>>>(buffer, total);
  CHECK(cudaGetLastError());
  CHECK(cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost));
  printf("RESULT {\"digest\": \"%llx\"}\n", result);
}
