//===- FiniteDifferences.cpp - Checks gradients against the kernel itself -===//
//
// The loss is the sum of each output times its given gradient. Moving an input
// a little must change that as the input's gradient says. The kernel runs on
// the interpreter with all floats in f32, since a small step would drown in
// the rounding of narrower ones.
//
//===----------------------------------------------------------------------===//

#include "Workload.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "mlir/Parser/Parser.h"

#include <numeric>
#include <random>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;
using namespace attnrt;

using Numbers = std::vector<double>;

static Numbers readAll(const Array &array) {
  Numbers numbers;
  for (int64_t i = 0; i < array.count; ++i)
    numbers.push_back(array.getReal(i));
  return numbers;
}

/// Leaves out what is not finite, such as the places that nothing stores to.
static double dot(const Numbers &x, const Numbers &y) {
  return std::inner_product(
      x.begin(), x.end(), y.begin(), 0.0, std::plus(),
      [](double u, double v) { return std::isfinite(u * v) ? u * v : 0; });
}

static void widenFloats(KernelOp kernel) {
  Builder b(kernel);
  for (Value value : listValues(kernel)) {
    auto view = dyn_cast<ViewType>(value.getType());
    if (!isa<FloatType>(view ? view.getElementType()
                             : getElementTypeOrSelf(value)))
      continue;
    std::optional<double> number = getConstantNumber(value);
    value.setType(
        view ? ViewType::get(b.getContext(), b.getF32Type(), view.getExtents())
             : withElement(value.getType(), b.getF32Type()));
    if (auto constant = value.getDefiningOp<arith::ConstantOp>()) {
      TypedAttr wide =
          b.getF32FloatAttr(static_cast<float>(number.value_or(0)));
      if (auto tile = dyn_cast<ShapedType>(value.getType()))
        wide = SplatElementsAttr::get(tile, wide);
      constant.setValueAttr(wide);
    }
  }
  kernel.walk([](Operation *op) {
    if (!isa<arith::ExtFOp, arith::TruncFOp>(op))
      return;
    op->replaceAllUsesWith(op->getOperands());
    op->erase();
  });
}

/// Whether the source has a `stop_gradient`. Other detached values only serve a
/// stand-in.
static bool stopsGradient(KernelOp kernel) {
  kernel.walk([](DetachOp detach) {
    if (detach->getNumOperands() > 1)
      detach.replaceAllUsesWith(detach.getValue());
  });
  SmallVector<Value> stored;
  kernel.walk([&](StoreOp store) { stored.push_back(store.getValue()); });
  return llvm::any_of(getSources(stored), [](Value source) {
    return source.getDefiningOp<DetachOp>();
  });
}

/// `hasSteps` says whether the kernel changes in ways that its gradient rightly
/// leaves out.
static Description compileInF32(CompileRequest request, bool &hasSteps) {
  request.gradient.reset();
  request.schedule = getForwardOptions(request.schedule);
  CompileResult plain = compile(request);
  if (!plain.succeeded)
    fail(plain.diagnostics);
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<AttnDialect>();
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(
      Description::parse(plain.description).program, &context);
  hasSteps = !!containsOp<math::FloorOp, math::RoundEvenOp, arith::FPToSIOp>(
                 *module) ||
             stopsGradient(getKernels(*module)[0]);
  widenFloats(getKernels(*module)[0]);
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream, OpPrintingFlags().enableDebugInfo());
  return Description::parse(
      compileOrFail(
          {.path = "wide.mlir", .text = text, .stage = Stage::Description})
          .description);
}

namespace {
class Prober {
public:
  Prober(const Description &kernel, Workload &gradients);

  /// The inputs that it could check.
  SmallVector<StringRef> run();

private:
  Array *findGradient(const Array &array);
  double getLoss();
  bool probe(Array &input, const Numbers &gradient, const Numbers &direction,
             double spread);

  Workload &gradients, wide;
  /// The size of the loss's terms, to which its rounding is proportional.
  double lossSize = 0;
  double loss = 0;
};
} // namespace

Prober::Prober(const Description &kernel, Workload &gradients)
    : gradients(gradients),
      wide(kernel,
           llvm::filter_to_vector(gradients.listSizes(),
                                  [&](StringRef size) {
                                    return kernel.findSize(
                                               size.split('=').first) >= 0;
                                  }),
           gradients) {
  // The gradient of a NaN may well be finite.
  Expectation(wide).interpret();
  loss = getLoss();
}

Array *Prober::findGradient(const Array &array) {
  std::string stem = std::string("d_") + array.name, name = stem;
  for (int copy = 2; wide.description.findParameter(name) >= 0; ++copy)
    name = stem + "_" + std::to_string(copy);
  return gradients.find(name);
}

double Prober::getLoss() {
  wide.interpret({});
  double sum = 0, squares = 0;
  for (Array &output : wide.arrays)
    if (Array *given = output.isOutput ? findGradient(output) : nullptr) {
      Numbers terms = readAll(output);
      for (auto [term, weight] : llvm::zip(terms, readAll(*given)))
        sum += term = std::isfinite(term) ? term * weight : 0;
      squares += dot(terms, terms);
    }
  lossSize = std::sqrt(squares);
  return sum;
}

/// False if the differences do not settle as the step shrinks. The errors of
/// single elements add up to `spread` times their norm.
bool Prober::probe(Array &input, const Numbers &gradient,
                   const Numbers &direction, double spread) {
  std::vector<char> original = input.bytes;
  Numbers x = readAll(input);
  double size = std::sqrt(dot(x, x) / static_cast<double>(x.size()));
  size = size > 0 ? size : 1;
  double rounding = gradients.getRounding(), claimed = dot(gradient, direction);
  std::optional<double> before;
  for (double step : {0x1p-8, 0x1p-11, 0x1p-14}) {
    double measured = 0, bend = 0;
    for (double move : {step * size, -step * size}) {
      for (int64_t i = 0; i < input.count; ++i)
        input.setReal(i, x[i] + move * direction[i]);
      double slope = (getLoss() - loss) / move;
      measured += slope / 2;
      bend = slope - bend;
    }
    llvm::copy(original, input.bytes.begin());
    double allowed = std::min(8 * rounding, 0.25) * spread *
                     (std::sqrt(dot(gradient, gradient)) + lossSize / size / 8);
    if (std::abs(measured - claimed) <= allowed)
      return true;
    // At a kink, such as a tie, the slopes on the two sides differ.
    if (before && std::abs(measured - *before) <= allowed / 2 &&
        std::abs(bend) <= std::abs(measured - claimed))
      fail("check failed: by its gradient, moving '", input.name,
           "' changes the loss at a rate of ", claimed,
           ", but finite differences give ", measured);
    before = measured;
  }
  return false;
}

SmallVector<StringRef> Prober::run() {
  SmallVector<StringRef> checked;
  std::mt19937_64 generator;
  for (Array &input : wide.arrays) {
    Array *computed = input.isOutput ? nullptr : findGradient(input);
    if (!computed || input.count == 0)
      continue;
    // The first direction shows a wrong factor, and the second a missing term.
    Numbers gradient = readAll(*computed), along, across;
    for (double slope : gradient) {
      along.push_back(slope < 0 ? -1 : 1);
      across.push_back(generator() % 2 ? -1 : 1);
    }
    if (probe(input, gradient, along, std::sqrt(along.size())) &&
        probe(input, gradient, across, 2))
      checked.push_back(input.name);
    else
      llvm::errs() << "warning: finite differences in '" << input.name
                   << "' do not settle, so they cannot check its gradient\n";
  }
  return checked;
}

std::string tools::checkByDifferences(const CompileRequest &request,
                                      Workload &gradients) {
  bool hasSteps = false;
  Description kernel = compileInF32(request, hasSteps);
  Prober prober(kernel, gradients);
  if (!hasSteps)
    return llvm::join(prober.run(), ", ");
  llvm::errs() << "warning: this kernel has steps, from floor, ceil, round, "
                  "argmax or a cast to an integer, or a stop_gradient, so "
                  "finite differences cannot check its gradients\n";
  return "";
}
