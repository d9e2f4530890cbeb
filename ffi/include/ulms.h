/* Hooks by which a framework tells ulms about its tensors. libulms_preload.so defines them.
 *
 * Any thread may call any of them, with or without CUDA in the process. None reads the memory that
 * it is told about. A null address, a size of zero and an unmatched call do nothing. */
#ifndef ULMS_H
#define ULMS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The framework has carved a tensor from its device memory. */
void fromFrameworkMalloc(void *ptr, size_t size);

/* It has released the tensor that begins at ptr. Work already queued still sees the contents;
 * after that they may be thrown away. */
void fromFrameworkFree(void *ptr);

/* The next kernel needs these bytes. Activations of the same address and size are counted. */
void fromFrameworkActivateTensor(uint64_t ptr, uint64_t size);

/* Undoes one activation of the same address and size. The contents are kept. */
void fromFrameworkDeactivateTensor(uint64_t ptr, uint64_t size);

/* These three have no effect on memory. */
void fromFrameworkTouchTensor(uint64_t ptr, uint64_t size);
void fromFrameworkEnterFunction(void);
void fromFrameworkExitFunction(void);

#ifdef __cplusplus
}
#endif

#endif
