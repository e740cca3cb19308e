//===- Schedule.cpp - Reading and writing schedule options ----------------===//

#include "attn/Dialect/Attn/IR/Schedule.h"

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
struct Option {
  StringRef name;
  int Schedule::*field;
  int low, high, step;
};
} // namespace

static constexpr Option kOptions[] = {
    {"consumers", &Schedule::consumers, 1, 3, 1},
    {"block", &Schedule::block, 16, 256, 16},
    {"width", &Schedule::width, 16, 256, 16},
    {"stages", &Schedule::stages, 0, 8, 1},
    {"tile_stages", &Schedule::tileStages, 0, 2, 1},
    {"store_cols", &Schedule::storeCols, 0, 256, 64},
    {"skip", &Schedule::skip, 0, 1, 1},
    {"rotate", &Schedule::rotate, 0, 1, 1},
    {"ping_pong", &Schedule::pingPong, 0, 1, 1},
    {"overlap", &Schedule::overlap, 0, 1, 1},
    {"guard", &Schedule::guard, 0, 1, 1},
    {"side_by_side", &Schedule::sideBySide, 0, 1, 1},
    {"gatherer", &Schedule::gatherer, 0, 1, 1},
    {"paired", &Schedule::paired, 0, 1, 1},
    {"residents", &Schedule::residents, 1, 2, 1},
    {"prepare", &Schedule::prepare, 0, 1, 1},
};

llvm::Error Schedule::apply(StringRef text) {
  SmallVector<StringRef> items;
  text.split(items, ',', -1, /*KeepEmpty=*/false);
  for (StringRef item : items) {
    auto [name, number] = item.split('=');
    auto *option = std::ranges::find(kOptions, name.trim(), &Option::name);
    if (option == std::end(kOptions))
      return llvm::createStringError(llvm::formatv(
          "unknown schedule option '{0}'; the options are {1}", name,
          llvm::map_range(kOptions, std::mem_fn(&Option::name))));
    int value = 0;
    if (number.trim().getAsInteger(10, value) || value < option->low ||
        value > option->high || value % option->step != 0)
      return llvm::createStringError(llvm::formatv(
          "schedule option '{0}' takes {1} to {2} in steps of {3}, not '{4}'",
          option->name, option->low, option->high, option->step, number));
    this->*option->field = value;
  }
  return llvm::Error::success();
}

std::string Schedule::str() const {
  auto format = [&](const Option &option) {
    return (option.name + "=" + Twine(this->*option.field)).str();
  };
  return llvm::join(llvm::map_to_vector(kOptions, format), ",");
}

Schedule Schedule::of(Operation *op) {
  auto kernel =
      isa<KernelOp>(op) ? cast<KernelOp>(op) : op->getParentOfType<KernelOp>();
  return kernel && kernel.getSchedule() ? kernel.getScheduleAttr().getValue()
                                        : Schedule();
}

Attribute ScheduleAttr::parse(AsmParser &parser, Type) {
  Schedule schedule;
  auto parseOption = [&]() -> ParseResult {
    SMLoc loc = parser.getCurrentLocation();
    StringRef name;
    int64_t value = 0;
    if (parser.parseKeyword(&name) || parser.parseEqual() ||
        parser.parseInteger(value))
      return failure();
    if (llvm::Error error = schedule.apply((name + "=" + Twine(value)).str()))
      return parser.emitError(loc, toString(std::move(error)));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseOption))
    return {};
  return get(parser.getContext(), schedule);
}

void ScheduleAttr::print(AsmPrinter &printer) const {
  printer << '<' << getValue().str() << '>';
}
