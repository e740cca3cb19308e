/* Runs the cubin of examples/attention.attn on a stream of its own, and then
 * the one that `attn-translate --grad --grad-of=o` makes of it. */

#include "common.h"

enum { HEADS = 2, LENGTH = 1000, D = 128, COUNT = HEADS * LENGTH * D };

/* The first arguments are inputs, which get equal elements. The others are
 * outputs, which need only their names. Copies the first of those to `result`.
 */
static void run(const char *path, attn_argument *arguments, int inputs,
                int count, uint16_t *result) {
  attn_kernel *kernel = load(path);
  cudaStream_t stream;
  checkCuda(cudaStreamCreate(&stream));
  for (int i = 0; i < inputs; ++i) {
    arguments[i] = (attn_argument){
        arguments[i].name,        ATTN_F16, 4, NULL, {1, HEADS, LENGTH, D},
        {COUNT, LENGTH * D, D, 1}};
    checkCuda(cudaMalloc(&arguments[i].data, 2 * COUNT));
    checkCuda(cudaMemsetAsync(arguments[i].data, 0x3C, 2 * COUNT, stream));
  }
  for (int i = inputs; i < count; ++i) {
    attn_argument *output = &arguments[i];
    checkAttn(attn_kernel_describe_output(kernel, arguments, inputs, output));
    size_t bytes = output->type == ATTN_F32 ? 4 : 2;
    checkCuda(cudaMalloc(&output->data,
                         output->shape[0] * output->strides[0] * bytes));
  }
  checkAttn(attn_kernel_launch(kernel, arguments, count, stream));
  /* The same again, as a loop would do it. */
  attn_launch *launch;
  checkAttn(attn_launch_prepare(kernel, arguments, count, &launch));
  for (int step = 0; step < 3; ++step)
    checkAttn(attn_launch_run(launch, NULL, stream));
  attn_launch_free(launch);
  checkCuda(cudaMemcpyAsync(result, arguments[inputs].data, 2 * COUNT,
                            cudaMemcpyDeviceToHost, stream));
  checkCuda(cudaStreamSynchronize(stream));
  for (int i = 0; i < count; ++i)
    checkCuda(cudaFree(arguments[i].data));
  attn_kernel_free(kernel);
}

int main(int argc, char **argv) {
  require(argc == 2 || argc == 3,
          "usage: launch attention.cubin [gradient.cubin]");
  static uint16_t result[COUNT];
  attn_argument forward[] = {{"q"}, {"k"}, {"v"}, {"o"}, {"lse"}};
  run(argv[1], forward, 3, 5, result);
  /* All values are equal, so every mean of them is that value. */
  for (int i = 0; i < COUNT; ++i)
    require(abs(result[i] - 0x3C3C) <= 1, "the output is wrong");
  printf("all %d outputs are right\n", COUNT);
  if (argc == 2)
    return 0;

  attn_argument backward[] = {{"q"},   {"k"},   {"v"},   {"d_o"},
                              {"d_v"}, {"d_q"}, {"d_k"}, {"attn_workspace"}};
  run(argv[2], backward, 4, 8, result);
  /* The first key gets 1 + 1/2 + ... + 1/1000 of d_o, which is 7.924. */
  for (int i = 0; i < D; ++i)
    require(abs(result[i] - 0x47ED) <= 2, "the gradient is wrong");
  printf("the gradient is right\n");
  return 0;
}
