/* One step of decoding on a paged cache, from the cubins that this writes:
 *
 *   attn.warm_up(8, 2, 128, page_size=16, folder="cubins")
 */

#include "common.h"

enum { BATCH = 2, KEY_HEADS = 2, GROUP = 4, D = 128, PAGE = 16, PAGES = 8 };
enum { NEW = BATCH * KEY_HEADS * D };

static attn_kernel *loadFrom(const char *folder, const char *name) {
  char path[4096];
  snprintf(path, sizeof(path), "%s/%s.cubin", folder, name);
  return load(path);
}

/* Makes the tensor dense, and fills it from `values` or else with zeros. */
static attn_argument allocate(attn_argument tensor, const void *values) {
  size_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = (int64_t)count;
    count *= tensor.shape[axis];
  }
  size_t bytes = count * (tensor.type == ATTN_BF16 ? 2 : 4);
  checkCuda(cudaMalloc(&tensor.data, bytes));
  checkCuda(values ? cudaMemcpy(tensor.data, values, bytes, cudaMemcpyDefault)
                   : cudaMemset(tensor.data, 0, bytes));
  return tensor;
}

static attn_argument renamed(attn_argument tensor, const char *name) {
  tensor.name = name;
  return tensor;
}

int main(int argc, char **argv) {
  require(argc == 2, "usage: serve FOLDER");
  attn_kernel *appendKeys = loadFrom(argv[1], "append_k"),
              *appendValues = loadFrom(argv[1], "append_v"),
              *decode = loadFrom(argv[1], "decode_1");

  /* The lengths count the new tokens, whose keys are 0 and values 64. */
  int32_t counts[BATCH] = {64, 32}, pages[PAGES] = {5, 2, 7, 0, 1, 6, 3, 4};
  uint16_t sixtyFours[NEW];
  for (int i = 0; i < NEW; ++i)
    sixtyFours[i] = 0x4280;
  attn_argument
      cache = {"cache", ATTN_BF16, 4, NULL, {PAGES, KEY_HEADS, PAGE, D}},
      token = {"new", ATTN_BF16, 4, NULL, {BATCH, KEY_HEADS, 1, D}},
      /* The query heads that share a key head are its rows. */
      q = {"q", ATTN_BF16, 4, NULL, {BATCH, KEY_HEADS, GROUP, D}},
      lengths = {"lengths", ATTN_I32, 1, NULL, {BATCH}},
      table = {"page_table", ATTN_I32, 2, NULL, {BATCH, PAGES / BATCH}};
  lengths = allocate(lengths, counts);
  table = allocate(table, pages);
  attn_argument k = allocate(cache, NULL), v = allocate(cache, NULL);
  attn_argument newKeys[] = {allocate(token, NULL), lengths, table, k};
  attn_argument newValues[] = {allocate(token, sixtyFours), lengths, table, v};
  attn_argument step[] = {allocate(q, NULL), renamed(k, "k"), renamed(v, "v"),
                          lengths,           table,           {"o"},
                          {"lse"},           {ATTN_WORKSPACE}};
  for (int i = 5; i < 8; ++i) {
    checkAttn(attn_kernel_describe_output(decode, step, 5, &step[i]));
    step[i] = allocate(step[i], NULL);
  }

  checkAttn(attn_kernel_launch(appendKeys, newKeys, 4, NULL));
  checkAttn(attn_kernel_launch(appendValues, newValues, 4, NULL));
  checkAttn(attn_kernel_launch(decode, step, 8, NULL));

  /* All keys are equal, so the results are the means 1 and 2. */
  static uint16_t o[BATCH][KEY_HEADS * GROUP * D];
  checkCuda(cudaMemcpy(o, step[5].data, sizeof(o), cudaMemcpyDefault));
  for (int i = 0; i < KEY_HEADS * GROUP * D; ++i)
    require(o[0][i] == 0x3F80 && o[1][i] == 0x4000, "the output is wrong");
  printf("the step is right\n");
  return 0;
}
