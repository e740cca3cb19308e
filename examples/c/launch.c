/* Runs the cubin of examples/attention.attn on a stream of its own. */

#include <attn/attn.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 2, LENGTH = 1000, D = 128, COUNT = HEADS * LENGTH * D };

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

int main(int argc, char **argv) {
  require(argc == 2, "usage: launch attention.cubin");
  attn_kernel *kernel = load(argv[1]);
  cudaStream_t stream;
  checkCuda(cudaStreamCreate(&stream));

  attn_argument arguments[5] = {{"q"}, {"k"}, {"v"}, {"o"}, {"lse"}};
  for (int i = 0; i < 3; ++i) {
    arguments[i] = (attn_argument){
        arguments[i].name,        ATTN_F16, 4, NULL, {1, HEADS, LENGTH, D},
        {COUNT, LENGTH * D, D, 1}};
    checkCuda(cudaMalloc(&arguments[i].data, 2 * COUNT));
    checkCuda(cudaMemsetAsync(arguments[i].data, 0x3C, 2 * COUNT, stream));
  }
  for (int i = 3; i < 5; ++i) {
    attn_argument *output = &arguments[i];
    checkAttn(attn_kernel_describe_output(kernel, arguments, 3, output));
    size_t bytes = output->type == ATTN_F32 ? 4 : 2;
    checkCuda(cudaMalloc(&output->data,
                         output->shape[0] * output->strides[0] * bytes));
  }
  checkAttn(attn_kernel_launch(kernel, arguments, 5, stream));

  static uint16_t o[COUNT];
  checkCuda(cudaMemcpyAsync(o, arguments[3].data, sizeof(o),
                            cudaMemcpyDeviceToHost, stream));
  checkCuda(cudaStreamSynchronize(stream));
  /* All values are equal, so every mean of them is that value. */
  for (int i = 0; i < COUNT; ++i)
    require(abs(o[i] - 0x3C3C) <= 1, "the output is wrong");
  printf("all %d outputs are right\n", COUNT);
  attn_kernel_free(kernel);
  return 0;
}
