//===- Overlap.cpp - Whether strided tensors share memory -----------------===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <bit>
#include <map>

using namespace attnrt;

/// From the first byte to the last.
static int64_t getReach(const attn_argument &tensor) {
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis)
    elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return elements * getTypeBytes(tensor.type) - 1;
}

/// Strides, the longest first, and how often each may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

/// Whether some of the steps, which together make `reach`, make `distance`.
static bool reaches(Steps::const_iterator step, Steps::const_iterator end,
                    int64_t distance, int64_t reach, int &budget) {
  if (step == end || --budget < 0)
    return distance == 0;
  auto [stride, most] = *step;
  reach -= stride * most;
  for (int64_t times = std::min(most, distance / stride);
       times >= 0 && distance - times * stride <= reach && budget > 0; --times)
    if (reaches(std::next(step), end, distance - times * stride, reach, budget))
      return true;
  return false;
}

bool attnrt::overlap(const attn_argument &first, const attn_argument &second) {
  // Sizes that no memory has could overflow the sums.
  for (const attn_argument *tensor : {&first, &second})
    for (int axis = 0; axis < tensor->rank; ++axis)
      if (tensor->shape[axis] == 0 ||
          (tensor->shape[axis] > 1 &&
           static_cast<double>(tensor->strides[axis]) *
                   static_cast<double>(tensor->shape[axis]) >
               0x1p50))
        return false;
  // From the first one's start to the second one's end, walking forwards in one
  // and backwards in the other.
  int64_t distance = std::bit_cast<int64_t>(second.data) -
                     std::bit_cast<int64_t>(first.data) + getReach(second);
  int64_t reach = getReach(first) + getReach(second);
  if (distance < 0 || distance > reach)
    return false;
  Steps steps;
  for (const attn_argument *tensor : {&first, &second}) {
    int64_t bytes = getTypeBytes(tensor->type);
    steps[1] += bytes * tensor->shape[tensor->rank - 1] - 1;
    for (int axis = 0; axis + 1 < tensor->rank; ++axis)
      if (tensor->shape[axis] > 1 && tensor->strides[axis] > 0)
        steps[tensor->strides[axis] * bytes] += tensor->shape[axis] - 1;
  }
  int budget = 10000;
  return reaches(steps.begin(), steps.end(), distance, reach, budget);
}

bool attnrt::overlapsItself(const attn_argument &tensor) {
  // Two different elements differ first along some axis.
  attn_argument slice = tensor;
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 2)
      continue;
    attn_argument rest = slice;
    slice.shape[axis] = 1;
    rest.shape[axis] -= 1;
    rest.data = static_cast<char *>(rest.data) +
                rest.strides[axis] * getTypeBytes(tensor.type);
    if (overlap(slice, rest))
      return true;
  }
  return false;
}
