//===- Workspace.cpp - Temporaries, and outputs that start at zero --------===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <cmath>
#include <ranges>

using namespace attnrt;

constexpr int64_t kUnitBytes = 4 * kUnitFloats;

int64_t Call::countUnits(size_t temporary) {
  attn_argument tensor = describe(temporary);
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
    units += description.parameters[i].isTemporary ? countUnits(i) : 0;
  if (units > INT32_MAX)
    fail("the temporaries of '", description.name, "' would take ",
         units * kUnitBytes >> 30, " GiB");
  --depth;
  return units;
}

bool Call::forgoTemporaries() {
  auto all = description.parameters |
             std::views::filter(&Description::Parameter::isTemporary);
  hasForgone = std::ranges::all_of(all, [](const Description::Parameter &each) {
    return each.isOptional && !each.shape.empty() &&
           each.shape.back().size >= 0;
  });
  for (size_t i = 0; i < given.size() && hasForgone; ++i)
    if (description.parameters[i].isTemporary) {
      sizes[description.parameters[i].shape.back().size] = 0;
      given[i] = &temporaries.emplace_back(describe(i));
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
  temporaries.clear();
  temporaries.reserve(given.size() + 1);
  const attn_argument *&workspace = given[description.workspace];
  if (!workspace && forgoTemporaries())
    return;
  if (!workspace && onHost) {
    attn_argument &own =
        temporaries.emplace_back(describe(description.workspace));
    // NaN shows up in any result that reads what was never written.
    hostWorkspace.assign(countElements(own) + 1, NAN);
    own.data = hostWorkspace.data();
    workspace = &own;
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
      given[i] = &temporaries.emplace_back(describe(i));
      temporaries.back().data =
          static_cast<char *>(workspace->data) + units * kUnitBytes;
      units += countUnits(i);
    }
  }
  if (units * kUnitFloats > countElements(*workspace) ||
      (units > 1 && workspace->strides[0] != kUnitFloats))
    fail("'", kWorkspaceName, "' must be dense, with at least ", units,
         " rows");
}

static void addStrips(const attn_argument &tensor, std::vector<Strip> &strips) {
  struct Axis {
    size_t stride, extent;
    auto operator<=>(const Axis &) const = default;
  };
  size_t bytes = getTypeBytes(tensor.type);
  std::vector<Axis> axes, outer;
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (tensor.shape[axis] > 1)
      axes.push_back({tensor.strides[axis] * bytes,
                      static_cast<size_t>(tensor.shape[axis])});
  std::ranges::sort(axes);
  for (Axis axis : axes)
    if (outer.empty() && axis.stride == bytes)
      bytes *= axis.extent;
    else if (!outer.empty() &&
             axis.stride == outer.back().stride * outer.back().extent)
      outer.back().extent *= axis.extent;
    else
      outer.push_back(axis);

  size_t first = strips.size();
  strips.push_back({static_cast<char *>(tensor.data), bytes,
                    outer.empty() ? 1 : outer[0].extent,
                    outer.empty() ? bytes : outer[0].stride});
  for (size_t axis = 1; axis < outer.size(); ++axis)
    for (size_t count = strips.size() - first, i = count;
         i < count * outer[axis].extent; ++i)
      strips.emplace_back(Strip(strips[first + i - count])).data +=
          outer[axis].stride;
}

std::vector<Strip> Call::listZeroed() const {
  std::vector<Strip> strips;
  if (size_t bytes = zeroedUnits * kUnitBytes)
    strips.push_back({static_cast<char *>(given[description.workspace]->data),
                      bytes, 1, bytes});
  for (size_t i = 0; i < given.size(); ++i)
    if (const Description::Parameter &parameter = description.parameters[i];
        parameter.isZeroed && parameter.isOutput && description.isPublic(i) &&
        countElements(*given[i]) > 0)
      addStrips(*given[i], strips);
  return strips;
}
