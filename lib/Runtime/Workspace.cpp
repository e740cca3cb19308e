//===- Workspace.cpp - Temporaries, and outputs that start at zero --------===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <cmath>
#include <map>

using namespace attnrt;

constexpr int64_t kUnitBytes = 4 * kUnitFloats;

static int64_t countUnits(const attn_argument &tensor) {
  if (countElements(tensor) == 0)
    return 0;
  return (tensor.shape[0] * tensor.strides[0] * getTypeBytes(tensor.type) +
          kUnitBytes - 1) /
         kUnitBytes;
}

int64_t Call::countWorkspaceUnits() {
  if (++depth > 1000)
    fail("the temporaries of '", description.name,
         "' depend on their own size");
  int64_t units = 0;
  for (size_t i = 0; i < given.size(); ++i)
    units +=
        description.parameters[i].isTemporary ? countUnits(describe(i)) : 0;
  if (units > INT32_MAX)
    fail("the temporaries of '", description.name, "' would take ",
         units * kUnitBytes >> 30, " GiB");
  --depth;
  return units;
}

attn_argument &Call::make(size_t parameter) {
  made.resize(given.size());
  given[parameter] = &made[parameter];
  return made[parameter] = describe(parameter);
}

bool Call::forgoTemporaries() {
  hasForgone = std::ranges::all_of(description.parameters, [](auto &each) {
    return !each.isTemporary ||
           (each.isOptional && each.shape.back().size >= 0);
  });
  for (size_t i = 0; i < given.size() && hasForgone; ++i)
    if (description.parameters[i].isTemporary) {
      sizes[description.parameters[i].shape.back().size] = 0;
      make(i);
    }
  return hasForgone;
}

bool Call::isIdle(const Description::Launch &launch) const {
  return std::ranges::none_of(launch.parameters, [&](int i) {
    return description.parameters[i].isOutput && countElements(*given[i]) > 0;
  });
}

void Call::placeTemporaries(bool onHost) {
  if (description.workspace < 0)
    return;
  const attn_argument *&workspace = given[description.workspace];
  if (!workspace && forgoTemporaries())
    return;
  if (!workspace && onHost) {
    attn_argument &own = make(description.workspace);
    // NaN shows up in any result that reads what was never written.
    hostWorkspace.assign(countElements(own) + 1, NAN);
    own.data = hostWorkspace.data();
  }
  if (!workspace)
    fail("'", description.name, "' has temporaries, so it needs the output '",
         kWorkspaceName, "'");
  if (countElements(*workspace) > 0 &&
      (!workspace->data ||
       reinterpret_cast<uintptr_t>(workspace->data) % 16 != 0 ||
       workspace->strides[0] % 4 != 0 || workspace->strides[1] % 4 != 0))
    fail("the rows of '", kWorkspaceName,
         "' must start at multiples of 16 bytes");

  // Those that start at zero come first, so that one fill serves them all.
  int64_t units = 0;
  for (bool isZeroed : {true, false}) {
    zeroedUnits = units;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!description.parameters[i].isTemporary ||
          description.parameters[i].isZeroed != isZeroed)
        continue;
      make(i).data = static_cast<char *>(workspace->data) + units * kUnitBytes;
      units += countUnits(*given[i]);
    }
  }
  if (units * kUnitFloats > countElements(*workspace) ||
      (units > 1 && workspace->strides[0] != kUnitFloats))
    fail("'", kWorkspaceName, "' must be dense, with at least ", units,
         " rows");
}

/// One strip grows along as many axes as it can, and repeats along the others.
static void addStrips(const attn_argument &tensor, std::vector<Strip> &strips) {
  size_t bytes = getTypeBytes(tensor.type), rows = 1, pitch = 0;
  std::multimap<size_t, size_t> extentsByStride;
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (tensor.shape[axis] > 1)
      extentsByStride.emplace(tensor.strides[axis] * bytes, tensor.shape[axis]);
  std::vector<char *> starts{static_cast<char *>(tensor.data)};
  for (auto [stride, extent] : extentsByStride) {
    if (rows == 1)
      pitch = stride;
    if (rows == 1 && stride == bytes)
      bytes *= extent;
    else if (stride == rows * pitch)
      rows *= extent;
    else
      for (size_t i = 0, more = starts.size() * (extent - 1); i < more; ++i)
        starts.push_back(starts[i] + stride);
  }
  for (char *start : starts)
    strips.push_back({start, bytes, rows, pitch});
}

std::vector<Strip> Call::listZeroed(std::span<const std::string> more) const {
  std::vector<Strip> strips;
  if (size_t bytes = zeroedUnits * kUnitBytes)
    strips.push_back({static_cast<char *>(given[description.workspace]->data),
                      bytes, 1, bytes});
  for (size_t i = 0; i < given.size(); ++i)
    if (const Description::Parameter &parameter = description.parameters[i];
        (parameter.isZeroed || std::ranges::count(more, parameter.name)) &&
        parameter.isOutput && description.isPublic(i) &&
        countElements(*given[i]) > 0)
      addStrips(*given[i], strips);
  return strips;
}
