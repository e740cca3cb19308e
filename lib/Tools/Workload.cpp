//===- Workload.cpp - Makes, loads and saves attn-run's tensors -----------===//

#include "Workload.h"

#include "attn/Interpreter/Interpreter.h"
#include "attn/Runtime/Npy.h"

#include <random>
#include <unistd.h>

using namespace mlir;
using namespace mlir::attn::tools;
using namespace attnrt;

Array::Array(const attn_argument &given) : layout(given) {
  int64_t size =
      getTypeBytes(layout.type) *
      (layout.rank ? std::max<int64_t>(layout.shape[0], 1) * layout.strides[0]
                   : 1);
  if (size > sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE))
    fail("'", layout.name, "' would take ", size >> 30,
         " GiB, more than half of this machine's memory");
  bytes.assign(size, '\xFF');
  layout.data = bytes.data();
}

void Array::forEach(function_ref<void(int64_t, char *)> visit) {
  int64_t cols = layout.rank ? layout.shape[layout.rank - 1] : 1,
          size = getTypeBytes(layout.type);
  int64_t pitch = layout.rank > 1 ? layout.strides[layout.rank - 2] : cols;
  for (int64_t row = 0, index = 0, count = countElements(layout); index < count;
       ++row)
    for (int64_t col = 0; col < cols; ++col)
      visit(index++, &bytes[(row * pitch + col) * size]);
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

static void writeChecked(const attn_argument &layout, char *element,
                         int64_t value) {
  if (readInteger(layout.type, &value) != value)
    fail("'", layout.name, "' holds ", getTypeName(layout.type), ", which ",
         value, " does not fit");
  writeInteger(layout.type, element, value);
}

void Array::loadFile(StringRef path) {
  withNpy(path, [&](const NpyArray &file) {
    std::span<const int64_t> shape(layout.shape, layout.rank);
    if (!std::ranges::equal(file.shape, shape))
      fail("its shape is ", formatShape(file.shape), ", but that of '",
           layout.name, "' is ", formatShape(shape));
    if (file.isFloat() && !isFloat(layout.type))
      fail("it holds floats, but '", layout.name, "' holds ",
           getTypeName(layout.type));
    forEach([&](int64_t index, char *element) {
      if (isFloat(layout.type))
        writeReal(layout.type, element,
                  static_cast<float>(file.getReal(index)));
      else
        writeChecked(layout, element, file.getInteger(index));
    });
  });
}

void Array::saveFile(StringRef path, StringRef input) {
  writeFile(path, input, [&](raw_ostream &out) {
    out << NpyArray::makeHeader(layout.type,
                                std::span(layout.shape, layout.rank));
    forEach([&](int64_t, char *element) {
      // NumPy lacks these types, so they are saved as f32.
      if (layout.type != ATTN_BF16 && !attnrt::isEightBit(layout.type)) {
        out.write(element, getTypeBytes(layout.type));
        return;
      }
      auto real = static_cast<float>(readReal(layout.type, element));
      out.write(reinterpret_cast<const char *>(&real), sizeof(real));
    });
  });
}

static void fillWithText(Array &array, StringRef text) {
  int32_t type = array.layout.type;
  double real = 0;
  int64_t integer = text.equals_insensitive("true") ? 1 : 0;
  bool isTruth =
      type == ATTN_BOOL && (integer || text.equals_insensitive("false"));
  if (!isTruth && !(isFloat(type) ? llvm::to_float(text, real)
                                  : llvm::to_integer(text, integer, 10)))
    fail("'", array.layout.name, "' takes a value of type ", getTypeName(type),
         ", uniform(LOW,HIGH), normal(MEAN,DEVIATION) or a .npy file, not '",
         text.str(), "'");
  array.forEach([&](int64_t, char *element) {
    isFloat(type) ? writeReal(type, element, static_cast<float>(real))
                  : writeChecked(array.layout, element, integer);
  });
}

/// Takes each element from a table of draws, which is many times faster than
/// drawing each.
static void fillFromDraws(Array &array, std::mt19937_64 &generator,
                          function_ref<void(char *)> draw) {
  std::vector<int64_t> table(1 << 16);
  for (int64_t &entry : table)
    draw(reinterpret_cast<char *>(&entry));
  uint64_t bits = 0;
  array.forEach([&](int64_t index, char *element) {
    bits = index % 4 == 0 ? generator() : bits >> 16;
    writeInteger(array.layout.type, element, table[bits & 0xFFFF]);
  });
}

static bool isDistribution(StringRef text) {
  return text.starts_with("uniform(") || text.starts_with("normal(");
}

static void fillRandomly(Array &array, std::mt19937_64 &generator,
                         StringRef text) {
  int32_t type = array.layout.type;
  if (text.empty() && !isFloat(type) && type != ATTN_BOOL)
    fail("random integers would mean nothing, so give '", array.layout.name,
         "' with --arg ", array.layout.name, "=FILE.npy or --arg '",
         array.layout.name, "=uniform(LOW,HIGH)'");
  auto [kind, inside] = (text.empty() ? "normal(0,1)" : text).split('(');
  bool isUniform = kind == "uniform", isClosed = inside.consume_back(")");
  auto [first, second] = inside.split(',');
  if (!isFloat(type) && !text.empty()) {
    int64_t low = 0, high = 0;
    if (!isUniform || !isClosed || !llvm::to_integer(first.trim(), low, 10) ||
        !llvm::to_integer(second.trim(), high, 10) || low >= high)
      fail("'", array.layout.name,
           "' takes uniform(LOW,HIGH), which draws "
           "whole numbers from LOW and below HIGH, not '",
           text.str(), "'");
    std::uniform_int_distribution<int64_t> uniform(low, high - 1);
    return fillFromDraws(array, generator, [&](char *entry) {
      writeChecked(array.layout, entry, uniform(generator));
    });
  }
  float x = 0, y = 0;
  if (!isClosed || first.trim().empty() || second.trim().empty() ||
      !llvm::to_float(first.trim(), x) || !llvm::to_float(second.trim(), y) ||
      !std::isfinite(y - x) || y < (isUniform ? x : 0))
    fail("'", array.layout.name,
         "' takes uniform(LOW,HIGH) with LOW <= HIGH, "
         "or normal(MEAN,DEVIATION) with DEVIATION >= 0, not '",
         text.str(), "'");
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<float> uniform;
  fillFromDraws(array, generator, [&](char *entry) {
    float value = isUniform ? x + (y - x) * uniform(generator)
                            : x + y * normal(generator);
    isFloat(type) ? writeReal(type, entry, value)
                  : writeInteger(type, entry, value > 0);
  });
}

Workload::Workload(const Description &description, ArrayRef<std::string> sizes,
                   ArrayRef<std::string> arguments, uint64_t seed)
    : description(description), sizes(sizes), arguments(arguments) {
  llvm::StringMap<StringRef> given;
  for (StringRef argument : arguments) {
    auto [name, value] = splitAssignment(argument, "--arg");
    auto parameter = std::ranges::find(description.parameters, name,
                                       &Description::Parameter::name);
    if (parameter == description.parameters.end() || parameter->isOutput)
      fail("'", description.name, "' has no input '", name.str(), "'");
    if (!given.insert({name, value}).second)
      fail("'", name.str(), "' is given twice");
  }
  std::mt19937_64 generator(seed);
  auto fill = [&](Array &array) {
    StringRef value = given.lookup(array.layout.name);
    if (value.ends_with(".npy"))
      array.loadFile(value);
    else if (value.empty() || isDistribution(value))
      fillRandomly(array, generator, value);
    else
      fillWithText(array, value);
  };
  // Scalars and files come first, since they may fix sizes.
  std::vector<attn_argument> known;
  for (const Description::Parameter &parameter : description.parameters) {
    attn_argument layout{parameter.name.c_str(), parameter.type};
    if (parameter.shape.empty() && given.contains(parameter.name)) {
      fill(arrays.emplace_back(layout));
      known.push_back(arrays.back().layout);
    } else if (StringRef path = given.lookup(parameter.name);
               path.ends_with(".npy")) {
      withNpy(path, [&](const NpyArray &file) {
        layout.rank = static_cast<int32_t>(
            llvm::copy(file.shape, layout.shape) - layout.shape);
      });
      std::ranges::fill(layout.strides, 1);
      known.push_back(layout);
    }
  }
  Call call(description, known);
  for (StringRef size : sizes) {
    auto [name, text] = splitAssignment(size, "--shape");
    int64_t value = 0;
    if (!llvm::to_integer(text, value, 10))
      fail("the size ", name.str(), " must be a whole number, not '",
           text.str(), "'");
    if (std::ranges::count(description.sizes, name, &Description::Size::name) ==
        0)
      fail("'", description.name, "' has no run-time size ", name.str(),
           "; a compile-time parameter is set with -D");
    call.setSize(name, value);
  }

  for (auto [i, parameter] : llvm::enumerate(description.parameters)) {
    if (parameter.shape.empty() || !description.isPublic(i))
      continue;
    try {
      arrays.emplace_back(call.describe(i));
    } catch (const attnrt::Error &error) {
      fail(error.what(), StringRef(error.what()).starts_with("nothing gives")
                             ? "; set it with --shape NAME=VALUE,..."
                             : "");
    }
    if (!parameter.isOutput)
      fill(arrays.back());
  }
}

std::vector<attn_argument> Workload::getArguments() const {
  std::vector<attn_argument> layouts;
  llvm::append_range(layouts,
                     llvm::map_range(arrays, std::mem_fn(&Array::layout)));
  return layouts;
}

bool Workload::isOutput(const Array &array) const {
  return std::ranges::find(description.parameters,
                           std::string_view(array.layout.name),
                           &Description::Parameter::name)
      ->isOutput;
}

Array *Workload::find(StringRef name) {
  for (Array &array : arrays)
    if (array.layout.name == name)
      return &array;
  return nullptr;
}

Array &Workload::getOutput(StringRef name) {
  if (Array *array = find(name); array && isOutput(*array))
    return *array;
  fail("'", description.name, "' has no output '", name.str(), "'");
}

double Workload::getRounding() const {
  double rounding = 0x1p-9;
  for (const Array &array : arrays)
    rounding =
        std::max(rounding, array.layout.type == ATTN_BF16          ? 0x1p-6
                           : attnrt::isEightBit(array.layout.type) ? 0x1p-3
                                                                   : 0);
  return rounding;
}

llvm::Expected<double> Workload::countFlops() const {
  std::vector<attn_argument> bound = getArguments();
  Call call(description, bound);
  if (!call.complete())
    return 0;
  return attn::countFlops(call);
}

double Workload::countBytes() const {
  double total = 0;
  for (const Array &array : arrays)
    total += array.layout.rank
                 ? static_cast<double>(countElements(array.layout) *
                                       getTypeBytes(array.layout.type))
                 : 0;
  return total;
}
