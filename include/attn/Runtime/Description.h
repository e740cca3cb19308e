//===- Description.h - A kernel's signature, and calls to it ----*- C++ -*-===//

#ifndef ATTN_RUNTIME_DESCRIPTION_H
#define ATTN_RUNTIME_DESCRIPTION_H

#include "attn/Runtime/Element.h"

#include <vector>

namespace attnrt {

constexpr int kDescriptionVersion = 1;

struct Number {
  int64_t integer = 0;
  float real = 0;
};

/// docs/formats.md defines each field.
struct Description {
  static Description parse(std::string_view json);

  struct Extent {
    bool operator==(const Extent &) const = default;

    /// A number, unless `size` is an index into `sizes`.
    int64_t number = 0;
    int size = -1;
  };
  struct Parameter {
    bool operator==(const Parameter &other) const {
      return type == other.type && isOutput == other.isOutput &&
             shape == other.shape;
    }

    std::string name;
    attn_type type;
    bool isOutput = false;
    std::vector<Extent> shape;
    /// The instruction that computes a scalar's default, or -1.
    int fallback = -1;
  };
  struct Size {
    std::string name;
    int definition = -1;
  };
  struct Instruction {
    std::string op;
    int bits = 64;
    std::vector<int> operands;
    Number constant;
  };
  struct Assertion {
    int condition;
    std::string message;
  };
  struct TensorMap {
    int parameter, rowAxis, boxRows;
  };

  std::string json, name, entry, program;
  std::vector<Parameter> parameters;
  std::vector<Size> sizes;
  std::vector<Instruction> code;
  std::vector<Assertion> assertions;
  std::vector<TensorMap> maps;
  int threads = 0, sharedBytes = 0;
  /// The parameter that is the workspace, or -1.
  int workspace = -1;
};

/// Arguments matched to a signature. The constructor checks all that are given.
class Call {
public:
  Call(const Description &description,
       std::span<const attn_argument> arguments);

  /// Gives a size that no argument has fixed.
  void setSize(std::string_view name, int64_t value);
  int64_t getSize(size_t index);
  Number getScalar(size_t parameter);
  /// A tensor of the right type and shape, with its rows padded if TMA copies
  /// it, and no data.
  attn_argument describe(size_t parameter);

  /// Checks that nothing is missing and that the assertions hold. False if all
  /// outputs are empty.
  bool complete();

  const Description &description;
  /// In the order of the parameters. Null where nothing was given.
  std::vector<const attn_argument *> given;

private:
  void bindTensor(size_t parameter);
  void bindScalar(size_t parameter);
  Number evaluate(int instruction);

  std::vector<std::optional<int64_t>> sizes;
  std::vector<std::optional<Number>> scalars, results;
  int depth = 0;
};

/// The launch description in a cubin, once the cubin is known to be whole.
std::string_view findDescription(std::string_view cubin);

} // namespace attnrt

#endif // ATTN_RUNTIME_DESCRIPTION_H
