// A plain CUDA program whose kernels find their buffers in objects on the device's heap.
#include "buffers.cuh"

struct Object {
  unsigned *buffer;
};

__global__ void make(Object **objects, int slot, unsigned *buffer) { objects[slot] = new Object{buffer}; }
__global__ void mix_objects(Object **objects, int to, int from) { mix(objects[to]->buffer, objects[from]->buffer); }

int main() {
  unsigned *buffers[BUFFERS];
  Object **objects;
  CHECK(cudaMalloc(&objects, sizeof buffers));
  for (int i = 0; i < BUFFERS; i++) {
    CHECK(cudaMalloc(&buffers[i], WORDS * sizeof(unsigned)));
    fill<<<BLOCKS, THREADS>>>(buffers[i], i);
    make<<<1, 1>>>(objects, i, buffers[i]);
  }
  run_rounds(buffers, [&](int to, int from) { mix_objects<<<BLOCKS, THREADS>>>(objects, to, from); });
}
