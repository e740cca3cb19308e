//===- Tuning.cpp - Reads tuning files ------------------------------------===//

#include "ScheduleSearch.h"

#include "attn/Target/Compiler.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::attn;

constexpr uint64_t kMaxTuningBytes = 65536;

llvm::Expected<Tuning>
Tuning::read(StringRef path, const std::map<std::string, std::string> &files) {
  std::string text;
  if (auto given = files.find(path.str()); given != files.end())
    text = given->second;
  else if (llvm::Error error = readFile(path, kMaxTuningBytes).moveInto(text))
    return error;
  auto fail = [&](const Twine &where, const Twine &what) {
    return llvm::createStringError(path + where + ": " + what +
                                   "; attn-run --tune writes a tuning file");
  };
  StringRef contents = text;
  contents.consume_front("\xEF\xBB\xBF");
  llvm::Expected<llvm::json::Value> file = llvm::json::parse(contents);
  if (!file) {
    std::string message = toString(file.takeError());
    SmallVector<StringRef> parts;
    llvm::Regex(R"(^\[([0-9]+:[0-9]+).*\]: (.*))").match(message, &parts);
    return parts.empty()
               ? fail("", message)
               : fail(":" + parts[1], "this is not JSON (" + parts[2] + ")");
  }

  const llvm::json::Object *fields = file->getAsObject();
  if (!fields)
    return fail(":1", "this must be a JSON object");
  auto findLine = [&](StringRef key) {
    size_t at = contents.find(("\"" + key + "\"").str());
    return at == StringRef::npos
               ? ""
               : ":" + std::to_string(contents.take_front(at).count('\n') + 1);
  };
  auto failKey = [&](StringRef key, const Twine &wanted) {
    return fail(findLine(key), "\"" + key + "\" " +
                                   (fields->get(key) ? "must be " + wanted
                                                     : Twine("is missing")));
  };
  if (fields->getInteger("version") > kTuningVersion)
    return llvm::createStringError(
        path + " was written by a newer attn; upgrade, or tune again");
  if (fields->getInteger("version") != kTuningVersion)
    return failKey("version", Twine(kTuningVersion));
  for (StringRef key : {"kernel", "schedule"})
    if (!fields->getString(key))
      return failKey(key, "a string");
  if (llvm::Error error = checkOptions(*fields->getString("schedule"), {}))
    return fail(findLine("schedule"), toString(std::move(error)));
  return Tuning{fields->getString("kernel")->str(),
                fields->getString("schedule")->str()};
}
