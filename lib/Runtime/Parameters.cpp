//===- Parameters.cpp - From arguments to a kernel's parameters -----------===//

#include "attn/Runtime/Kernel.h"

using namespace attnrt;

/// Copies move 16 bytes at a time, in panels of 128.
constexpr int64_t kAlignment = 16;
constexpr int64_t kPanelBytes = 128;

static void checkAlignment(const attn_argument &tensor) {
  if (countElements(tensor) == 0)
    return;
  if (reinterpret_cast<uintptr_t>(tensor.data) % kAlignment != 0)
    fail("'", tensor.name, "' must start at a multiple of 16 bytes; copy it");
  for (int axis = tensor.rank - 2; axis >= 0; --axis)
    if (tensor.shape[axis] > 1 &&
        tensor.strides[axis] * getTypeBytes(tensor.type) % kAlignment != 0)
      fail("'", tensor.name, "' has the stride ", tensor.strides[axis],
           " along axis ", axis,
           ", which is no multiple of 16 bytes; copy it, or pad its rows");
}

static TensorMapFields describeMap(const Description::TensorMap &recipe,
                                   const attn_argument &tensor, void *zeros) {
  bool isEmpty = countElements(tensor) == 0;
  auto bytes = static_cast<uint32_t>(getTypeBytes(tensor.type));
  TensorMapFields map{
      reinterpret_cast<uintptr_t>(isEmpty ? zeros : tensor.data),
      static_cast<uint32_t>(tensor.rank), bytes};
  map.holdsFloats = recipe.adds;
  for (int i = 0; i < tensor.rank; ++i) {
    int axis = tensor.rank - 1 - i;
    // A map has no empty axis, and an axis of one element may have any stride.
    map.extents[i] = isEmpty ? 1 : tensor.shape[axis];
    map.box[i] = i == 0                   ? kPanelBytes / bytes
                 : axis == recipe.rowAxis ? recipe.boxRows
                                          : 1;
    if (i > 0)
      map.strides[i - 1] =
          map.extents[i] == 1 ? kAlignment : tensor.strides[axis] * bytes;
  }
  return map;
}

size_t Parameters::countCounters(const Call &call) {
  // Two for claiming tiles, then one for each warp and record of a join.
  size_t most = 0;
  for (const Description::Launch &launch : call.description.launches)
    if (launch.parts >= 0)
      most = std::max<size_t>(most, call.given[launch.parts]->shape[0] *
                                        (launch.threads / 32 - 4));
  return 2 + most;
}

Parameters::Parameters(Call &call, const Description::Launch &launch,
                       void *zeros, void *counters) {
  const Description &description = call.description;
  for (int i : launch.aligned)
    checkAlignment(*call.given[i]);
  maps.reserve(launch.maps.size());
  words.reserve(64);
  for (const Description::TensorMap &recipe : launch.maps)
    maps.push_back(describeMap(recipe, *call.given[recipe.parameter], zeros));

  for (int i : launch.sizes)
    words.push_back(call.getSize(i));
  for (int i : launch.parameters) {
    const Description::Parameter &parameter = description.parameters[i];
    if (parameter.shape.empty()) {
      Number number = call.getScalar(i);
      words.push_back(isFloat(parameter.type)
                          ? std::bit_cast<uint32_t>(number.real)
                          : number.integer);
      continue;
    }
    const attn_argument &tensor = *call.given[i];
    words.push_back(reinterpret_cast<uintptr_t>(tensor.data));
    for (int axis = 0; axis + 1 < tensor.rank; ++axis)
      words.push_back(static_cast<uint64_t>(tensor.strides[axis]) *
                      getTypeBytes(tensor.type));
  }
  if (launch.runs >= 0)
    words.push_back(0);
  words.push_back(reinterpret_cast<uintptr_t>(counters));

  pointers.reserve(maps.size() + words.size());
  for (TensorMapFields &map : maps)
    pointers.push_back(&map);
  for (uint64_t &word : words)
    pointers.push_back(&word);
}
