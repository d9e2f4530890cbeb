/* Helpers for jobs on a driver that is made to fail. They try each call again, and give up with a
 * CUDA error if that does not help. Wrong data is never right.
 *
 * To be quick, the jobs are sized for a small budget and use only the end of each allocation. */
#pragma once
#include "client.h"

#define SMALL_BUDGET (8 * MIB)
#define BLOCK (2 * MIB)
enum { USED = 16 * 1024, ATTEMPTS = 4 };

/* The error on which the job gave up. From then on, `TRY` does nothing. */
extern CUresult given_up;

#define TRY(call) \
    for (int attempt = 1; !given_up; attempt++) { \
        CUresult result = (call); \
        if (result == CUDA_SUCCESS) break; \
        if (attempt == ATTEMPTS) given_up = result; \
    }

typedef struct {
    CUcontext context;
    CUfunction fill, mix, mix_table, mix_texture;
    CUstream stream, side;
    Tensor ballast;
    bool has_ballast;
    size_t free_at_first;
} Site;
/* The helpers queue their work in `site->stream`. */
extern Site *site;

Site *open_site(CUdevice device);
void go_to(Site *other);
/* Gives back all that the job has. Then it stops the failures, checks that nothing has leaked
 * (unless CLIENT_MAY_LEAK is set), and exits with the error on which the job gave up, if any. */
void close_sites(void);

/* Something for `close_sites` to give back, if the call before it succeeded. */
typedef enum { ALLOCATION, POOLED, PINNED, RESERVATION, HANDLE, MAPPING, IMPORT, TEXTURE, CAPTURE, GRAPH, EXECUTABLE } Kind;
void own(Kind kind, uint64_t thing);
/* Gives it back now. */
void give_back(Kind kind, uint64_t thing);

/* The end of a block, with a model. */
Tensor end_of(CUdeviceptr block);
CUdeviceptr block_of(Tensor tensor);
Tensor try_filled(void);
Tensor try_fill(Tensor target);
void try_mix(Tensor target, Tensor first, Tensor second);
void try_verify(Tensor tensor);
void try_order(CUstream earlier, CUstream later);
/* Uses a whole budget of other memory. */
void try_crowd_out(void);
void try_ballast(void);
CUdeviceptr try_reserve(void);
CUmemHandle try_create(int handle_types);
/* Maps a block, for use by this site. */
void try_map(CUdeviceptr address, CUmemHandle handle);
