//===- Lexer.cpp - Cuts source into tokens, with Python's indentation -----===//

#include "Syntax.h"
#include "attn/Frontend/Frontend.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn::frontend;

namespace {
class Lexer {
public:
  Lexer(StringRef source, StringAttr file)
      : rest(source), lineStart(source.data()), file(file) {}

  std::vector<Token> run();

private:
  Location here() const {
    return FileLineColLoc::get(
        file, line, static_cast<unsigned>(rest.data() - lineStart) + 1);
  }
  void take(Token::Kind kind, size_t length) {
    tokens.push_back({kind, rest.take_front(length), here()});
    rest = rest.drop_front(length);
  }
  bool atLineEnd() const {
    return rest.empty() || rest[0] == '\n' || rest[0] == '\r';
  }
  void followDirective(StringRef comment);
  void skipBlanks();
  void skipLineEnd();
  void lexIndentation();
  void lexToken();
  void lexString();
  void lexNumber();

  std::vector<Token> tokens;
  StringRef rest;
  const char *lineStart;
  StringAttr file;
  unsigned line = 1;
  SmallVector<unsigned> indents{0};
  SmallVector<Location> openBrackets;
};
} // namespace

/// As in C, `#line 12 "file"` says where the next line came from.
void Lexer::followDirective(StringRef comment) {
  unsigned number = 0;
  if (!comment.consume_front("#line ") || comment.consumeInteger(10, number))
    return;
  std::optional<llvm::json::Value> path =
      llvm::expectedToOptional(llvm::json::parse(comment));
  if (std::optional<StringRef> name = path ? path->getAsString() : std::nullopt;
      name && number > 0) {
    file = StringAttr::get(file.getContext(), *name);
    line = number - 1;
  }
}

void Lexer::skipBlanks() {
  rest = rest.ltrim(" \t\f");
  if (!rest.starts_with("#"))
    return;
  StringRef comment = rest.take_front(rest.find_first_of("\r\n"));
  followDirective(comment);
  rest = rest.drop_front(comment.size());
}

void Lexer::skipLineEnd() {
  rest.consume_front("\r");
  rest.consume_front("\n");
  lineStart = rest.data();
  ++line;
}

void Lexer::lexIndentation() {
  unsigned width = 0;
  for (char c : rest.take_while([](char c) { return c == ' ' || c == '\t'; }))
    width = c == '\t' ? width / 8 * 8 + 8 : width + 1;
  skipBlanks();
  if (atLineEnd())
    return;
  // Source in a Python string may be indented as a whole.
  if (tokens.empty())
    indents[0] = width;
  if (width > indents.back()) {
    indents.push_back(width);
    take(Token::Indent, 0);
  }
  for (; width < indents.back() && indents.size() > 1; indents.pop_back())
    take(Token::Dedent, 0);
  if (width != indents.back())
    reject(here(),
           "this indentation matches no enclosing block; line it up with one");
}

void Lexer::lexNumber() {
  bool isHex = rest.starts_with_insensitive("0x");
  size_t length = 0;
  auto continues = [&](char c) {
    bool isExponentSign = (c == '+' || c == '-') && !isHex &&
                          llvm::toLower(rest[length - 1]) == 'e';
    return llvm::isAlnum(c) || c == '_' || c == '.' || isExponentSign;
  };
  while (length < rest.size() && continues(rest[length]))
    ++length;
  bool isReal =
      !isHex && rest.take_front(length).find_first_of(".eE") != StringRef::npos;
  take(isReal ? Token::Real : Token::Integer, length);
}

void Lexer::lexString() {
  bool isLong = rest.starts_with("\"\"\"") || rest.starts_with("'''");
  StringRef quote = rest.take_front(isLong ? 3 : 1);
  size_t end = rest.find(quote, quote.size());
  StringRef text = rest.slice(quote.size(), end);
  if (end == StringRef::npos ||
      (!isLong && text.find_first_of("\r\n") != StringRef::npos))
    reject(here(), "this string never ends; close it with " + quote);
  tokens.push_back({Token::String, text, here()});
  rest = rest.drop_front(end + quote.size());
  line += text.count('\n');
  if (size_t last = text.rfind('\n'); last != StringRef::npos)
    lineStart = text.data() + last + 1;
}

void Lexer::lexToken() {
  char first = rest[0];
  if (first == '"' || first == '\'')
    return lexString();
  if (llvm::isDigit(first) ||
      (first == '.' && rest.size() > 1 && llvm::isDigit(rest[1])))
    return lexNumber();
  auto isInName = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  if (isInName(first))
    return take(Token::Name, rest.take_while(isInName).size());
  for (StringRef symbol :
       {"**=", "//=", "<<=", ">>=", "**", "//", "<<", ">>", "<=", ">=", "==",
        "!=",  "->",  "+=",  "-=",  "*=", "/=", "%=", "&=", "|=", "^="})
    if (rest.starts_with(symbol))
      return take(Token::Symbol, symbol.size());
  if (first == '@')
    reject(here(), "there is no '@'; write a matrix product as dot(a, b)");
  if (!llvm::isPrint(first))
    reject(
        here(),
        "unexpected character; outside comments and strings, use plain ASCII");
  if (!StringRef("()[]+-*/%&|^~<>=,.:").contains(first))
    reject(here(), "unexpected character '" + Twine(first) + "'");
  if (first == '(' || first == '[')
    openBrackets.push_back(here());
  else if ((first == ')' || first == ']') && !openBrackets.empty())
    openBrackets.pop_back();
  take(Token::Symbol, 1);
}

std::vector<Token> Lexer::run() {
  Location nowhere = UnknownLoc::get(file.getContext());
  if (rest.size() > attn::kMaxSourceBytes)
    reject(nowhere, file.getValue() + " is larger than " +
                        Twine(attn::kMaxSourceBytes / 1024) + " KiB");
  if (rest.starts_with("\xFF\xFE") || rest.starts_with("\xFE\xFF"))
    reject(nowhere, file.getValue() + " is UTF-16; save it as UTF-8");
  rest.consume_front("\xEF\xBB\xBF");
  lineStart = rest.data();
  while (!rest.empty()) {
    if (openBrackets.empty())
      lexIndentation();
    for (skipBlanks(); !atLineEnd(); skipBlanks()) {
      if (rest[0] == '\\' &&
          rest.drop_front().ltrim(" \t").find_first_of("\r\n") == 0) {
        rest = rest.drop_front().ltrim(" \t");
        skipLineEnd();
      } else {
        lexToken();
      }
    }
    if (openBrackets.empty() && !tokens.empty() &&
        tokens.back().kind != Token::Newline)
      take(Token::Newline, 0);
    if (!rest.empty())
      skipLineEnd();
  }
  if (!openBrackets.empty())
    reject(openBrackets.back(), "this bracket is never closed");
  for (; indents.size() > 1; indents.pop_back())
    take(Token::Dedent, 0);
  take(Token::End, 0);
  return std::move(tokens);
}

std::vector<Token> attn::frontend::tokenize(StringRef source, StringAttr file) {
  return Lexer(source, file).run();
}
