//===- Chip.cpp - Finds the code that a GPU can run -----------------------===//

#include "attn/Runtime/Chip.h"

#include "attn/Runtime/Element.h"

#include <charconv>

using namespace attnrt;

constexpr int kOldestCapability = 80;
/// From here on, all of a chip's instructions need a target that ends in "a".
constexpr int kFirstSpecific = 90;

Target Target::parse(std::string_view name) {
  Target target;
  std::string_view rest = name;
  if (name.starts_with("sm_"))
    if (auto [end, error] =
            std::from_chars(name.begin() + 3, name.end(), target.capability);
        error == std::errc())
      rest = {end, name.end()};
  if (rest == name || (!rest.empty() && rest != "a")) {
    std::string known;
    for (const Chip &chip : kChips)
      known += std::string(known.empty() ? "" : ", ") + chip.name + " (" +
               chip.cards + ")";
    fail("there is no chip '", name, "'; the chips are ", known);
  }
  if (target.capability < kOldestCapability)
    fail(name, " is too old; a kernel needs sm_", kOldestCapability,
         " or newer, such as an A100 or an RTX 30");
  return target;
}

std::string Target::getName() const {
  return "sm_" + std::to_string(capability) +
         (capability >= kFirstSpecific ? "a" : "");
}

/// A later chip is taken to have what the one with the least shared memory of
/// its generation has.
const Chip &Target::getChip() const {
  const Chip *nearest = nullptr;
  for (const Chip &chip : kChips) {
    if (chip.capability == capability)
      return chip;
    bool hasFeatures = chip.hasTma
                           ? capability >= kFirstSpecific
                           : chip.capability <= std::max(capability, 86);
    if (hasFeatures && !chip.hasWgmma)
      nearest = &chip;
  }
  return *nearest;
}
