//===- Workload.cpp - Makes, loads and saves attn-run's tensors -----------===//

#include "Workload.h"

#include "attn/Runtime/Npy.h"

#include <random>
#include <unistd.h>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;
using namespace attnrt;

Array::Array(const attn_argument &layout, bool isOutput)
    : attn_argument(layout), isOutput(isOutput) {
  int64_t size = getTypeBytes(type) *
                 (rank ? std::max<int64_t>(shape[0], 1) * strides[0] : 1);
  if (size > sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE))
    fail("'", name, "' would take ", size >> 30,
         " GiB, more than half of this machine's memory");
  bytes.assign(size, '\xFF');
  data = bytes.data();
}

char *Array::at(int64_t index) const {
  // Only the rows may be padded.
  if (rank > 1 && strides[rank - 2] != shape[rank - 1])
    index += index / shape[rank - 1] * (strides[rank - 2] - shape[rank - 1]);
  return static_cast<char *>(data) + index * getTypeBytes(type);
}

void Array::setReal(int64_t index, double value) {
  writeReal(type, at(index), static_cast<float>(value));
}

void Array::setInteger(int64_t index, int64_t value) {
  if (readInteger(type, &value) != value)
    fail("'", name, "' holds ", getTypeName(type), ", which ", value,
         " does not fit");
  writeInteger(type, at(index), value);
}

template <typename Use>
static void withNpy(StringRef path, Use use) {
  std::string contents = unwrap(attn::readFile(path, INT64_MAX));
  try {
    use(NpyArray::parse(contents));
  } catch (const attnrt::Error &error) {
    fail(path.str(), ": ", error.what());
  }
}

void Array::loadFile(StringRef path) {
  withNpy(path, [&](const NpyArray &file) {
    std::span<const int64_t> own(shape, rank);
    if (!std::ranges::equal(file.shape, own))
      fail("its shape is ", formatShape(file.shape), ", but that of '", name,
           "' is ", formatShape(own));
    if (file.isFloat() && !isFloat(type))
      fail("it holds floats, but '", name, "' holds ", getTypeName(type));
    for (int64_t i = 0; i < count; ++i)
      if (isFloat(type))
        setReal(i, file.getReal(i));
      else
        setInteger(i, file.getInteger(i));
  });
}

void Array::saveFile(StringRef path, StringRef input) const {
  std::string file = NpyArray::makeHeader(type, std::span(shape, rank));
  for (int64_t i = 0; i < count; ++i)
    // NumPy lacks these types, so they are saved as f32.
    if (type == ATTN_BF16 || attnrt::isEightBit(type)) {
      auto real = static_cast<float>(getReal(i));
      file.append(reinterpret_cast<const char *>(&real), sizeof(real));
    } else {
      file.append(at(i), getTypeBytes(type));
    }
  writeFile(path, input, file);
}

static void fillWithText(Array &array, StringRef text) {
  int32_t type = array.type;
  double real = 0;
  int64_t integer = text.equals_insensitive("true") ? 1 : 0;
  bool isTruth =
      type == ATTN_BOOL && (integer || text.equals_insensitive("false"));
  if (!isTruth && !(isFloat(type) ? llvm::to_float(text, real)
                                  : llvm::to_integer(text, integer, 10)))
    fail("'", array.name, "' takes a value of type ", getTypeName(type),
         ", uniform(LOW,HIGH), normal(MEAN,DEVIATION) or a .npy file, not '",
         text.str(), "'");
  for (int64_t i = 0; i < array.count; ++i)
    isFloat(type) ? array.setReal(i, real) : array.setInteger(i, integer);
}

/// Draws each element from the distribution that `text` names, if any.
static void draw(Array &array, std::mt19937_64 &generator, StringRef text) {
  bool isReal = isFloat(array.type);
  if (text.empty() && !isReal && array.type != ATTN_BOOL)
    fail("random integers would mean nothing, so give '", array.name,
         "' with --arg ", array.name, "=FILE.npy or --arg '", array.name,
         "=uniform(LOW,HIGH)'");
  auto [kind, inside] = (text.empty() ? "normal(0,1)" : text).split('(');
  bool isUniform = kind == "uniform", isClosed = inside.consume_back(")");
  auto [first, second] = inside.split(',');
  if (!isReal && !text.empty()) {
    int64_t low = 0, high = 0;
    if (!isUniform || !isClosed || !llvm::to_integer(first.trim(), low, 10) ||
        !llvm::to_integer(second.trim(), high, 10) || low >= high)
      fail("'", array.name,
           "' takes uniform(LOW,HIGH), which draws "
           "whole numbers from LOW and below HIGH, not '",
           text.str(), "'");
    std::uniform_int_distribution<int64_t> uniform(low, high - 1);
    for (int64_t i = 0; i < array.count; ++i)
      array.setInteger(i, uniform(generator));
    return;
  }
  float x = 0, y = 0;
  if (!isClosed || first.trim().empty() || second.trim().empty() ||
      !llvm::to_float(first.trim(), x) || !llvm::to_float(second.trim(), y) ||
      !std::isfinite(y - x) || y < (isUniform ? x : 0))
    fail("'", array.name,
         "' takes uniform(LOW,HIGH) with LOW <= HIGH, "
         "or normal(MEAN,DEVIATION) with DEVIATION >= 0, not '",
         text.str(), "'");
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<float> uniform;
  for (int64_t i = 0; i < array.count; ++i) {
    float value = isUniform ? x + (y - x) * uniform(generator)
                            : x + y * normal(generator);
    isReal ? array.setReal(i, value) : array.setInteger(i, value > 0);
  }
}

/// Fills an input as its `--arg` says.
static void fill(Array &array, std::mt19937_64 &generator, StringRef text) {
  if (text.ends_with(".npy"))
    return array.loadFile(text);
  if (!text.empty() && !text.starts_with("uniform(") &&
      !text.starts_with("normal("))
    return fillWithText(array, text);
  // Picking from a table of draws is many times faster than drawing each.
  Array table({array.name, array.type, 1, nullptr, {1 << 16}, {1}}, false);
  draw(table, generator, text);
  uint64_t bits = 0, size = getTypeBytes(array.type);
  for (int64_t i = 0; i < array.count; ++i) {
    bits = i % 4 == 0 ? generator() : bits >> 16;
    std::memcpy(array.at(i), &table.bytes[(bits & 0xFFFF) * size], size);
  }
}

Workload::Workload(const Description &description, ArrayRef<std::string> sizes,
                   ArrayRef<std::string> arguments, uint64_t seed)
    : description(description) {
  llvm::StringMap<StringRef> given;
  for (StringRef argument : arguments) {
    auto [name, value] = splitAssignment(argument, "--arg");
    int index = description.findParameter(name);
    if (index < 0 || (description.parameters[index].isOutput &&
                      !description.parameters[index].isUpdated))
      fail("'", description.name, "' has no input '", name.str(), "'");
    if (!given.insert({name, value}).second)
      fail("'", name.str(), "' is given twice");
  }
  std::mt19937_64 generator(seed);
  // Scalars and files come first, since they may fix sizes.
  std::vector<attn_argument> known;
  for (const Description::Parameter &parameter : description.parameters) {
    attn_argument layout{parameter.name.c_str(), parameter.type};
    StringRef text = given.lookup(parameter.name);
    if (parameter.shape.empty() && !text.empty()) {
      fill(arrays.emplace_back(layout, /*isOutput=*/false), generator, text);
      known.push_back(arrays.back());
    } else if (text.ends_with(".npy")) {
      withNpy(text, [&](const NpyArray &file) {
        layout.rank = static_cast<int32_t>(
            llvm::copy(file.shape, layout.shape) - layout.shape);
      });
      std::ranges::fill(layout.strides, 1);
      known.push_back(layout);
    }
  }
  addTensors(Call(description, known), sizes, [&](Array &array) {
    fill(array, generator, given.lookup(array.name));
  });
}

/// Copies the elements that `to` has room for.
static void copyCorner(const Array &from, Array &to) {
  for (int64_t i = 0; i < to.count; ++i) {
    int64_t source = 0, rest = i, step = 1;
    for (int axis = to.rank; axis-- > 0; rest /= to.shape[axis]) {
      source += rest % to.shape[axis] % from.shape[axis] * step;
      step *= from.shape[axis];
    }
    if (isFloat(to.type))
      to.setReal(i, from.getReal(source));
    else
      to.setInteger(i, readInteger(from.type, from.at(source)));
  }
}

Workload::Workload(const Description &description, ArrayRef<std::string> sizes,
                   const Workload &model)
    : description(description) {
  for (const Array &array : model.arrays)
    if (array.rank == 0 && description.findParameter(array.name) >= 0)
      arrays.push_back(array);
  addTensors(bind(), sizes, [&](Array &array) {
    for (const Array &given : model.arrays)
      if (StringRef(given.name) == array.name)
        copyCorner(given, array);
  });
}

std::vector<std::string> Workload::listSizes() const {
  std::vector<std::string> sizes;
  Call call = bind();
  call.complete();
  for (auto [i, size] : llvm::enumerate(description.sizes))
    if (size.definition < 0 && size.name != attnrt::kWorkspaceUnits)
      sizes.push_back(size.name + "=" + std::to_string(call.getSize(i)));
  return sizes;
}

void Workload::addTensors(Call call, ArrayRef<std::string> sizes,
                          function_ref<void(Array &)> fill) {
  for (StringRef size : sizes) {
    auto [name, text] = splitAssignment(size, "--shape");
    int64_t value = 0;
    if (!llvm::to_integer(text, value, 10))
      fail("the size ", name.str(), " must be a whole number, not '",
           text.str(), "'");
    int index = description.findSize(name);
    if (index < 0)
      fail("'", description.name, "' has no run-time size ", name.str(),
           "; a compile-time parameter is set with -D");
    call.setSize(index, value);
  }

  for (auto [i, parameter] : llvm::enumerate(description.parameters)) {
    if (parameter.shape.empty() || !description.isPublic(i))
      continue;
    try {
      arrays.emplace_back(call.describe(i), parameter.isOutput);
    } catch (const attnrt::Error &error) {
      fail(error.what(), StringRef(error.what()).starts_with("nothing gives")
                             ? "; set it with --shape NAME=VALUE,..."
                             : "");
    }
    if (!parameter.isOutput || parameter.isUpdated)
      fill(arrays.back());
    if (parameter.isUpdated)
      arrays.back().initial = arrays.back().bytes;
  }
  bind().complete();
}

Call Workload::bind() const {
  return {description,
          std::vector<attn_argument>(arrays.begin(), arrays.end())};
}

InterpreterStatistics Workload::interpret(const InterpreterOptions &options) {
  Call call = bind();
  if (!call.complete())
    return {};
  return attn::interpret(call, options);
}

Array *Workload::find(StringRef name) {
  for (Array &array : arrays)
    if (array.name == name)
      return &array;
  return nullptr;
}

Array &Workload::getOutput(StringRef name) {
  if (Array *array = find(name); array && array->isOutput)
    return *array;
  fail("'", description.name, "' has no output '", name.str(), "'");
}

double Workload::getRounding() const {
  double rounding = 0x1p-9;
  for (const Array &array : arrays)
    if (array.type == ATTN_BF16 || attnrt::isEightBit(array.type))
      rounding = std::max(rounding, array.type == ATTN_BF16 ? 0x1p-6 : 0x1p-3);
  return rounding;
}

double Workload::countFlops(bool warns) const {
  Call call = bind();
  if (!call.complete())
    return 0;
  try {
    return attn::countFlops(call);
  } catch (const attnrt::Error &error) {
    if (warns)
      llvm::errs() << "warning: cannot count FLOPs, so give --flops: "
                   << error.what() << "\n";
    return 0;
  }
}

double Workload::countBytes() const {
  double total = 0;
  for (const Array &array : arrays)
    if (array.rank > 0)
      total += static_cast<double>(array.count * getTypeBytes(array.type));
  return total;
}
