/* A streaming graph as HPVM's compiler sets it up: a chain of stages, each of which adds one. */
#pragma once
#include <stdlib.h>

#include "hpvm-rt.h"

enum { STAGES = 6 };

struct link {
  void *in, *out, *last;
};

static void *add_one(void *argument) {
  struct link link = *(struct link *)argument;
  free(argument);
  while (!llvm_hpvm_bufferPop(link.last))
    llvm_hpvm_bufferPush(link.out, llvm_hpvm_bufferPop(link.in) + 1);
  return NULL;
}

static void set_up_chain(void *arguments, void *graph) {
  (void)arguments;
  void *edges[STAGES + 1] = {llvm_hpvm_createBindInBuffer(graph, 8, 0)};
  for (int i = 1; i < STAGES; i++) edges[i] = llvm_hpvm_createEdgeBuffer(graph, 8);
  edges[STAGES] = llvm_hpvm_createBindOutBuffer(graph, 8);
  for (int i = 0; i < STAGES; i++) {
    struct link *link = malloc(sizeof *link);
    *link = (struct link){edges[i], edges[i + 1], llvm_hpvm_createLastInputBuffer(graph, 8)};
    llvm_hpvm_createThread(graph, add_one, link);
  }
}

static inline void *launch_chain(void) { return llvm_hpvm_streamLaunch(set_up_chain, NULL); }

static inline void push(void *graph, uint64_t value) { llvm_hpvm_streamPush(graph, &value); }

/* The value that was pushed, if every stage has done its work. */
static inline uint64_t pop(void *graph) {
  uint64_t *block = llvm_hpvm_streamPop(graph), value = *block;
  free(block);
  return value - STAGES;
}
