//===- Description.h - A kernel's signature, and calls to it ----*- C++ -*-===//

#ifndef ATTN_RUNTIME_DESCRIPTION_H
#define ATTN_RUNTIME_DESCRIPTION_H

#include "attn/Runtime/Chip.h"
#include "attn/Runtime/Element.h"

#include <cstring>
#include <vector>

namespace attnrt {

constexpr int kDescriptionVersion = 3;
/// The output from which a launch takes its temporaries, in units of so many
/// floats.
constexpr const char *kWorkspaceName = ATTN_WORKSPACE;
constexpr const char *kWorkspaceUnits = "workspace units";
constexpr int64_t kUnitFloats = 64;
/// Starts the name of the temporary through which a split loop merges.
constexpr const char *kPartsPrefix = "attn_parts_of_";

struct Number {
  int64_t integer = 0;
  float real = 0;
};

/// docs/formats.md defines each field.
struct Description {
  static Description parse(std::string_view json);

  struct Extent {
    /// A number, unless `size` is an index into `sizes`.
    int64_t number = 0;
    int size = -1;
  };
  struct Parameter {
    std::string name;
    attn_type type;
    bool isOutput = false;
    std::vector<Extent> shape;
    /// The instruction that computes a scalar's default, or -1.
    int fallback = -1;
    bool isZeroed = false, isTemporary = false;
    /// For an output: whether the kernel reads it too.
    bool isUpdated = false;
    /// For a temporary: whether the kernels are right with its last size 0 too.
    bool isOptional = false;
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
    bool adds = false;
  };
  struct Role {
    std::string kind;
    int firstWarp, warps;
  };
  struct Launch {
    std::string entry;
    int threads = 0, sharedBytes = 0;
    /// The thread blocks for each SM.
    int residents = 1;
    std::vector<TensorMap> maps;
    /// What the entry takes, as indices into the description's own.
    std::vector<int> sizes, parameters;
    /// The parameters whose rows must start at multiples of 16 bytes.
    std::vector<int> aligned;
    /// The parameter through which a split loop merges, or -1.
    int parts = -1;
    /// The size that says how often it runs, or -1 for once.
    int runs = -1;
    bool isReplay = false;
    /// Whether its code itself waits for the stream's earlier work.
    bool mayStartEarly = false;
    /// If set, it waits only at its end instead, and so may start early only
    /// after one of these launches.
    std::optional<std::vector<int>> beside;
    std::vector<Role> roles;
  };

  /// These give -1 if there is none of that name.
  int findParameter(std::string_view name) const;
  int findSize(std::string_view name) const;
  /// Whether callers pass this parameter for their own sake.
  bool isPublic(size_t parameter) const {
    return !parameters[parameter].isTemporary &&
           static_cast<int>(parameter) != workspace;
  }
  bool needsAlignedRows(size_t parameter) const;

  std::string json, name, program;
  const Chip *chip = &kChips[0];
  Target target;
  /// The arguments, then the temporaries.
  std::vector<Parameter> parameters;
  std::vector<Size> sizes;
  std::vector<Instruction> code;
  std::vector<Assertion> assertions;
  std::vector<Launch> launches;
  /// The parameter that is the workspace, or -1.
  int workspace = -1;
};

/// `rows` runs of `bytes`, which lie `pitch` apart.
struct Strip {
  /// For host memory.
  void clear() const {
    for (size_t row = 0; row < rows; ++row)
      std::memset(data + row * pitch, 0, bytes);
  }

  char *data;
  size_t bytes, rows, pitch;
};

/// Whether two tensors provably share a byte, and whether two elements of one
/// do.
bool overlap(const attn_argument &first, const attn_argument &second);
bool overlapsItself(const attn_argument &tensor);

/// Arguments matched to a signature. The constructor copies and checks them.
class Call {
public:
  Call(const Description &description, std::span<const attn_argument> passed);
  Call(const Call &) = delete;

  /// Gives a size that no argument has fixed.
  void setSize(size_t index, int64_t value);
  int64_t getSize(size_t index);
  Number getScalar(size_t parameter);
  /// A tensor of the right type and shape, with its rows padded if they must be
  /// aligned, and no data.
  attn_argument describe(size_t parameter);

  /// Checks that nothing is missing and that the assertions hold. False if all
  /// outputs are empty.
  bool complete();
  /// Places the temporaries in the workspace, once the call is complete. If
  /// none was given, it does without optional ones, and with `onHost` makes the
  /// others.
  void placeTemporaries(bool onHost = false);
  /// Each kernel's number with the number of its run, in the order in which
  /// they start. `counts` has for each the size that says how often it runs, or
  /// -1.
  std::vector<std::pair<size_t, int>> listRuns(std::span<const int> counts);
  /// The same for the launches that are not idle.
  std::vector<std::pair<size_t, int>> listRuns();
  /// Whether all that a launch writes is empty.
  bool isIdle(const Description::Launch &launch) const;
  /// The memory that must be zero when the first kernel starts. The outputs
  /// with `more` names count too.
  std::vector<Strip> listZeroed(std::span<const std::string> more = {}) const;

  const Description &description;
  /// In the caller's order.
  std::vector<attn_argument> arguments;
  /// In the order of the parameters. Null where nothing was given.
  std::vector<const attn_argument *> given;

private:
  void bindTensor(size_t parameter);
  void bindScalar(size_t parameter);
  Number evaluate(int instruction);
  void checkOverlaps(size_t output) const;
  int64_t countWorkspaceUnits();
  attn_argument &make(size_t parameter);
  bool forgoTemporaries();

  std::vector<std::optional<int64_t>> sizes;
  std::vector<std::optional<Number>> scalars, results;
  int depth = 0;
  bool hasForgone = false;
  /// By parameter, the tensors that the call made itself.
  std::vector<attn_argument> made;
  std::vector<float> hostWorkspace;
  size_t zeroedUnits = 0;
};

/// The launch description in a cubin, once the cubin is known to be whole.
std::string_view findDescription(std::string_view cubin);

} // namespace attnrt

#endif // ATTN_RUNTIME_DESCRIPTION_H
