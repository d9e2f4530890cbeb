// A plain CUDA program whose kernels reach memory that their arguments do not show.
// Usage: pointer_tables KIND. Each table is built at the start, long before its first use.
#include "buffers.cuh"

__constant__ unsigned *constant_table[BUFFERS];
__device__ unsigned *device_table[BUFFERS];

__global__ void write_table(unsigned **table, int slot, unsigned *buffer) { table[slot] = buffer; }
__global__ void write_variable(int slot, unsigned *buffer) { device_table[slot] = buffer; }
__global__ void mix_table(unsigned **table, int to, int from) { mix(table[to], table[from]); }
__global__ void mix_constant(int to, int from) { mix(constant_table[to], constant_table[from]); }
__global__ void mix_variable(int to, int from) { mix(device_table[to], device_table[from]); }

__global__ void mix_texture(unsigned *to, cudaTextureObject_t from) {
  to[word()] = to[word()] * 3 + tex1Dfetch<unsigned>(from, word());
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

  run_rounds(buffers, [&](int to, int from) {
    if (kind == "constant") mix_constant<<<BLOCKS, THREADS>>>(to, from);
    else if (kind == "variable") mix_variable<<<BLOCKS, THREADS>>>(to, from);
    else if (kind == "texture") mix_texture<<<BLOCKS, THREADS>>>(buffers[to], textures[from]);
    else mix_table<<<BLOCKS, THREADS>>>(table, to, from);
  });
}
