//===- Messages.cpp - Errors, warnings and remarks, in order --------------===//

#include "Explain.h"

#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;
using namespace mlir::attn;

/// Drops the names of variables.
static Location getPlace(const Diagnostic &message) {
  Location loc = message.getLocation();
  auto place = loc->findInstanceOf<FileLineColLoc>();
  return place && isa<NameLoc>(loc) ? place : loc;
}

ScopedDiagnosticHandler attn::keepMessages(MLIRContext &context,
                                           Messages &messages) {
  return {&context,
          [&](Diagnostic &message) { messages.push_back(std::move(message)); }};
}

std::string attn::printMessages(Messages messages, llvm::SourceMgr &sources,
                                MLIRContext &context, Cost least) {
  auto getRank = [](Diagnostic &message) {
    return std::tuple(message.getSeverity() == DiagnosticSeverity::Error,
                      message.getSeverity() == DiagnosticSeverity::Warning,
                      getCost(message));
  };
  llvm::erase_if(messages,
                 [&](Diagnostic &message) { return getCost(message) < least; });
  std::string text;
  llvm::raw_string_ostream stream(text);
  SourceMgrDiagnosticHandler printer(sources, &context, stream);
  while (!messages.empty()) {
    auto gravest = std::ranges::max_element(messages, {}, getRank);
    Diagnostic first = std::move(*gravest);
    messages.erase(gravest);
    // A remark names its other lines. Each error or warning shows its own.
    auto own = first.getLocation()->findInstanceOf<FileLineColLoc>();
    std::set<unsigned> lines;
    llvm::erase_if(messages, [&](const Diagnostic &other) {
      if (other.str() != first.str())
        return false;
      auto place = other.getLocation()->findInstanceOf<FileLineColLoc>();
      bool isElsewhere = first.getSeverity() == DiagnosticSeverity::Remark &&
                         own && place &&
                         place.getFilename() == own.getFilename();
      if (isElsewhere && place.getLine() != own.getLine())
        lines.insert(place.getLine());
      return isElsewhere || getPlace(other) == getPlace(first);
    });
    InFlightDiagnostic diagnostic =
        context.getDiagEngine().emit(getPlace(first), first.getSeverity())
        << first.str();
    if (!lines.empty())
      diagnostic << (lines.size() == 1 ? " (also on line " : " (also on lines ")
                 << lines << ")";
    for (Diagnostic &note : first.getNotes())
      diagnostic.attachNote(getPlace(note)) << note.str();
  }
  // MLIR prints a missing location so.
  constexpr StringRef kNowhere = "<unknown>:0: ";
  for (size_t at = 0; (at = text.find(kNowhere, at)) != std::string::npos;)
    text.erase(at, kNowhere.size());
  return text;
}
