/*===- attn.h - The C interface of the attn runtime ---------------*- C -*-===*\
|*                                                                            *|
|* Loads a cubin that attn-translate wrote, and launches it. A function that  *|
|* returns an int gives 0 for success. All are safe to call from any thread.  *|
|*                                                                            *|
\*===----------------------------------------------------------------------===*/

#ifndef ATTN_ATTN_H
#define ATTN_ATTN_H

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTN_API __attribute__((visibility("default")))
#define ATTN_MAX_RANK 8
#define ATTN_WORKSPACE "attn_workspace"

typedef enum {
  ATTN_BOOL,
  ATTN_I32,
  ATTN_I64,
  ATTN_U32,
  ATTN_F16,
  ATTN_BF16,
  ATTN_F32,
  ATTN_E4M3,
  ATTN_E5M2,
  ATTN_I8,
  ATTN_U8
} attn_type;

/* A tensor in device memory, or with rank 0 a scalar in host memory. */
typedef struct {
  const char *name;
  int32_t type; /* An attn_type. A scalar may have any that holds its value. */
  int32_t rank;
  void *data;
  int64_t shape[ATTN_MAX_RANK];
  int64_t strides[ATTN_MAX_RANK]; /* In elements. */
} attn_argument;

typedef struct attn_kernel attn_kernel;
typedef struct attn_launch attn_launch;

/* What went wrong in this thread's last failed call. */
ATTN_API const char *attn_last_error(void);

/* Copies and checks a cubin. Needs no GPU. */
ATTN_API int attn_kernel_load(const void *cubin, size_t bytes,
                              attn_kernel **kernel);

/* Its launches must have finished, and no CUDA graph that holds one may run
 * again. */
ATTN_API void attn_kernel_free(attn_kernel *kernel);

/* The launch description, as JSON. It lives as long as the kernel. */
ATTN_API const char *attn_kernel_description(const attn_kernel *kernel);

/* Fills in the type, rank, shape and strides of the output `output->name`,
 * given the inputs. Rows are padded where the kernel needs that. */
ATTN_API int attn_kernel_describe_output(const attn_kernel *kernel,
                                         const attn_argument *inputs,
                                         size_t count, attn_argument *output);

/* Uses at most so many SMs from now on, or all of them for 0. */
ATTN_API void attn_kernel_limit_blocks(attn_kernel *kernel, uint32_t blocks);

/* Checks the inputs and outputs, which may come in any order, and launches on
 * the GPU that holds them. `stream` is a cudaStream_t or CUstream.
 * A kernel that splits a loop, and a program of several kernels, has one more
 * output for its temporaries, which holds nothing between launches. It is named
 * ATTN_WORKSPACE. */
ATTN_API int attn_kernel_launch(attn_kernel *kernel,
                                const attn_argument *arguments, size_t count,
                                void *stream);

/* Checks and copies the arguments, and the scalars' values, for a launch that
 * runs many times. Needs no GPU. The kernel must outlive the launch. */
ATTN_API int attn_launch_prepare(attn_kernel *kernel,
                                 const attn_argument *arguments, size_t count,
                                 attn_launch **launch);

/* `addresses` has each argument's data, in the order in which they were
 * prepared; those of scalars are ignored. Null keeps the last ones. */
ATTN_API int attn_launch_run(attn_launch *launch, void *const *addresses,
                             void *stream);

/* Its runs need not have finished. */
ATTN_API void attn_launch_free(attn_launch *launch);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif /* ATTN_ATTN_H */
