/* What the examples share. */

#include <attn/attn.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int isFine, const char *problem) {
  if (!isFine) {
    fprintf(stderr, "error: %s\n", problem);
    exit(1);
  }
}

static void checkAttn(int status) { require(status == 0, attn_last_error()); }
static void checkCuda(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

static attn_kernel *load(const char *path) {
  static char cubin[16 << 20];
  FILE *file = fopen(path, "rb");
  require(file != NULL, "cannot open the cubin");
  size_t bytes = fread(cubin, 1, sizeof(cubin), file);
  fclose(file);
  attn_kernel *kernel;
  checkAttn(attn_kernel_load(cubin, bytes, &kernel));
  return kernel;
}
