//===- Messages.cpp - Errors, warnings and remarks, in order --------------===//

#include "Messages.h"

#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;
using namespace mlir::attn;

/// Drops the names of variables.
static Location getPlace(Location loc) {
  auto place = loc->findInstanceOf<FileLineColLoc>();
  return place && isa<NameLoc>(loc) ? place : loc;
}

LogicalResult Messages::capture(MLIRContext &context,
                                function_ref<LogicalResult()> body) {
  ScopedDiagnosticHandler keep(&context, [&](Diagnostic &diagnostic) {
    Message &message = messages.emplace_back(
        Message{diagnostic.getSeverity(), getCost(diagnostic),
                getPlace(diagnostic.getLocation()), diagnostic.str()});
    for (Diagnostic &note : diagnostic.getNotes())
      message.notes.emplace_back(getPlace(note.getLocation()), note.str());
  });
  return body();
}

void Messages::append(const Messages &later) {
  llvm::append_range(messages, later.messages);
}

std::string Messages::print(llvm::SourceMgr &sources, MLIRContext &context,
                            Cost least) const {
  auto getRank = [](const Message &message) {
    return std::tuple(message.severity == DiagnosticSeverity::Error,
                      message.severity == DiagnosticSeverity::Warning,
                      message.cost);
  };
  auto waiting = llvm::filter_to_vector<0>(
      messages, [&](const Message &message) { return message.cost >= least; });
  std::string text;
  llvm::raw_string_ostream stream(text);
  SourceMgrDiagnosticHandler printer(sources, &context, stream);
  while (!waiting.empty()) {
    Message first = *std::ranges::max_element(waiting, {}, getRank);
    // A remark names its other lines. Each error or warning shows its own.
    auto own = first.loc->findInstanceOf<FileLineColLoc>();
    std::set<unsigned> lines;
    llvm::erase_if(waiting, [&](const Message &other) {
      auto place = other.loc->findInstanceOf<FileLineColLoc>();
      bool isElsewhere = other.text == first.text &&
                         first.severity == DiagnosticSeverity::Remark && own &&
                         place && place.getFilename() == own.getFilename();
      if (isElsewhere && place.getLine() != own.getLine())
        lines.insert(place.getLine());
      return isElsewhere ||
             (other.text == first.text && other.loc == first.loc);
    });
    InFlightDiagnostic diagnostic =
        context.getDiagEngine().emit(first.loc, first.severity) << first.text;
    if (!lines.empty())
      diagnostic << (lines.size() == 1 ? " (also on line " : " (also on lines ")
                 << lines << ")";
    for (auto &[loc, note] : first.notes)
      diagnostic.attachNote(loc) << note;
  }
  // MLIR prints a missing location so.
  constexpr StringRef kNowhere = "<unknown>:0: ";
  for (size_t at = 0; (at = text.find(kNowhere, at)) != std::string::npos;)
    text.erase(at, kNowhere.size());
  return text;
}
