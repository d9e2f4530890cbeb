// What the plain CUDA programs share: buffers of several budgets in all, and a digest of them.
#pragma once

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

// A buffer is 30 MiB, which is no whole number of pages, so each lies directly after the last.
constexpr int BUFFERS = 40, WORDS = 30 << 18, THREADS = 256, BLOCKS = WORDS / THREADS;

__device__ unsigned word() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ void mix(unsigned *to, const unsigned *from) { to[word()] = to[word()] * 3 + from[word()]; }

__global__ void fill(unsigned *buffer, unsigned seed) { buffer[word()] = word() * 2654435761u + seed; }
__global__ void churn(unsigned *buffer) { buffer[word()] += buffer[word()] >> 7; }

__global__ void add_up(const unsigned *buffer, unsigned long long *total) {
  unsigned long long sum = 0;
  for (int i = word(); i < WORDS; i += gridDim.x * blockDim.x) sum += buffer[i] * (i + 1ull);
  atomicAdd(total, sum);
}

// Goes round the buffers, and now and then calls `mix_pair(to, from)` for two that were not used lately.
template <class MixPair> void run_rounds(unsigned *const (&buffers)[BUFFERS], MixPair mix_pair) {
  for (int round = 0; round < 3; round++) {
    for (int i = 0; i < BUFFERS; i++) {
      churn<<<BLOCKS, THREADS>>>(buffers[i]);
      if (round > 0 && i % 5 == 0) mix_pair((i + 11 + round * 5) % BUFFERS, (i + 20) % BUFFERS);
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
