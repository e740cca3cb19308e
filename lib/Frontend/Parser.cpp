//===- Parser.cpp - Recursive descent over tokens -------------------------===//
//
// A node in braces lists its parts as they stand in the source, and C++ parses
// them in that order.
//
//===----------------------------------------------------------------------===//

#include "Syntax.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn::frontend;

/// The deepest nesting of blocks, brackets and operators.
constexpr unsigned kMaxDepth = 100;

namespace {
enum Precedence : uint8_t {
  NotAnOperator,
  Or,
  And,
  Not,
  Comparison,
  BitOr,
  BitXor,
  BitAnd,
  Shift,
  Sum,
  Product,
  Sign,
  Power
};

class Parser {
public:
  explicit Parser(ArrayRef<Token> tokens) : tokens(tokens) {}

  Node parseStatements(Token::Kind end);
  Node parseLoneExpression() { return endLine(parseExpression()); }

private:
  const Token &peek() const { return tokens.front(); }
  const Token &next() { return tokens.consume_front(); }
  bool at(Token::Kind kind) const { return peek().kind == kind; }
  bool at(StringRef text) const {
    return !at(Token::String) && peek().text == text;
  }
  bool accept(StringRef text);
  void expect(StringRef text);
  const Token &expectName();
  Node endLine(Node node);
  [[noreturn]] void failExpected(const Twine &what);
  Node absent() const { return {Node::Absent, {Token::End, "", peek().loc}}; }
  Node parseList(Node parent, StringRef close, Node (Parser::*parseItem)());

  Node parseAtom();
  Node parseArgument();
  Node parseIndex();
  Node parsePostfix();
  Node parseOperators(int lowest);
  Node parseExpression();
  Node parseAfter(StringRef text);
  Node parseTuple();
  Node parseParameter();
  Node parseParameters(StringRef open, StringRef close);
  Node parseBlock();
  Node parseIf();
  Node parseElse();
  Node parseImport();
  Node parseKernel();
  Node parseAssignment();
  Node parseStatement();

  ArrayRef<Token> tokens;
  unsigned depth = 0;
};
} // namespace

static bool isReserved(StringRef name) {
  return llvm::is_contained({"and", "assert", "break", "continue", "def",
                             "elif", "else", "for", "from", "if", "import",
                             "in", "kernel", "not", "or", "pass", "return",
                             "while"},
                            name);
}

static Precedence getPrecedence(const Token &token) {
  if (token.kind == Token::String)
    return NotAnOperator;
  return llvm::StringSwitch<Precedence>(token.text)
      .Case("or", Or)
      .Case("and", And)
      .Cases({"<", "<=", ">", ">=", "==", "!=", "is"}, Comparison)
      .Case("|", BitOr)
      .Case("^", BitXor)
      .Case("&", BitAnd)
      .Cases({"<<", ">>"}, Shift)
      .Cases({"+", "-"}, Sum)
      .Cases({"*", "/", "//", "%"}, Product)
      .Case("**", Power)
      .Default(NotAnOperator);
}

static void checkNesting(unsigned depth, Location loc) {
  if (depth > kMaxDepth)
    reject(loc, "this is nested more than " + Twine(kMaxDepth) +
                    " deep; name some of its parts");
}

void Node::add(Node child) {
  height = std::max(height, child.height + 1);
  checkNesting(height, child.loc);
  children.push_back(std::move(child));
}

bool Parser::accept(StringRef text) {
  if (!at(text))
    return false;
  next();
  return true;
}

void Parser::failExpected(const Twine &what) {
  auto [kind, text, loc] = peek();
  if (kind == Token::Indent)
    reject(loc, "this line is indented, but no block starts before it");
  if (text.empty())
    reject(loc, "expected " + what + " before the end of the line");
  reject(loc, "expected " + what + ", not '" + text + "'");
}

void Parser::expect(StringRef text) {
  if (!accept(text))
    failExpected("'" + text + "'");
}

const Token &Parser::expectName() {
  if (!at(Token::Name) || isReserved(peek().text))
    failExpected("a name");
  return next();
}

/// Takes the end of the line, which must follow `node`.
Node Parser::endLine(Node node) {
  if (!at(Token::Newline))
    failExpected("the end of the line");
  next();
  return node;
}

Node Parser::parseList(Node parent, StringRef close,
                       Node (Parser::*parseItem)()) {
  while (!accept(close)) {
    parent.add((this->*parseItem)());
    if (!accept(",") && !at(close))
      failExpected("',' or '" + close + "'");
  }
  return parent;
}

//===----------------------------------------------------------------------===//
// Expressions
//===----------------------------------------------------------------------===//

Node Parser::parseAtom() {
  if (at(Token::Integer))
    return {Node::Integer, next()};
  if (at(Token::Real))
    return {Node::Real, next()};
  if (at(Token::String))
    return {Node::String, next()};
  if (at(Token::Name) && !isReserved(peek().text))
    return {Node::Name, next()};
  if (!accept("("))
    failExpected("a value");
  Node inner = parseTuple();
  expect(")");
  return inner;
}

Node Parser::parseArgument() {
  if (at(Token::Name) && tokens[1].kind == Token::Symbol &&
      tokens[1].text == "=")
    return {Node::Keyword, next(), parseAfter("=")};
  return parseExpression();
}

Node Parser::parseIndex() {
  Node start = at(":") ? absent() : parseExpression();
  if (!at(":"))
    return start;
  auto parseBound = [&] {
    return at(",") || at("]") || at(":") ? absent() : parseExpression();
  };
  return {Node::Slice, next(), std::move(start), parseBound(),
          accept(":") ? parseBound() : absent()};
}

Node Parser::parsePostfix() {
  const Token &start = peek();
  Node node = parseAtom();
  while (true) {
    if (accept("."))
      node = {Node::Member, expectName(), std::move(node)};
    else if (accept("("))
      node = parseList({Node::Call, start, std::move(node)}, ")",
                       &Parser::parseArgument);
    else if (accept("["))
      node = parseList({Node::Subscript, start, std::move(node)}, "]",
                       &Parser::parseIndex);
    else
      return node;
  }
}

Node Parser::parseOperators(int lowest) {
  llvm::SaveAndRestore nested(depth, depth + 1);
  checkNesting(depth, peek().loc);
  bool isNot = at("not") && lowest <= Not;
  Node left =
      isNot || at("-") || at("+") || at("~")
          ? Node{Node::Unary, next(), parseOperators(isNot ? Not : Sign)}
          : parsePostfix();
  while (getPrecedence(peek()) >= lowest) {
    Precedence precedence = getPrecedence(peek());
    Token op = next();
    if (op.text == "is" && accept("not"))
      op.text = "is not";
    left = {Node::Binary, op, std::move(left),
            parseOperators(precedence == Power ? Sign : precedence + 1)};
    if (precedence == Comparison && getPrecedence(peek()) == Comparison)
      reject(peek().loc, "comparisons do not chain, and '&' and '|' bind "
                         "tighter than they do; write (a < b) & (b < c)");
  }
  return left;
}

Node Parser::parseExpression() {
  Node value = parseOperators(Or);
  if (!at("if"))
    return value;
  llvm::SaveAndRestore nested(depth, depth + 1);
  Node choice{Node::Conditional, next(), std::move(value), parseOperators(Or)};
  expect("else");
  choice.add(parseExpression());
  return choice;
}

/// The expression after `text`, if that comes next.
Node Parser::parseAfter(StringRef text) {
  return accept(text) ? parseExpression() : absent();
}

Node Parser::parseTuple() {
  const Token &start = peek();
  Node first = parseExpression();
  if (!at(","))
    return first;
  Node tuple{Node::Tuple, start, std::move(first)};
  while (accept(",") && !at(")") && !at("=") && !at(Token::Newline))
    tuple.add(parseExpression());
  return tuple;
}

//===----------------------------------------------------------------------===//
// Statements
//===----------------------------------------------------------------------===//

Node Parser::parseParameter() {
  return {Node::Parameter, expectName(), parseAfter(":"), parseAfter("=")};
}

Node Parser::parseParameters(StringRef open, StringRef close) {
  expect(open);
  return parseList({Node::Tuple, peek()}, close, &Parser::parseParameter);
}

Node Parser::parseBlock() {
  llvm::SaveAndRestore nested(depth, depth + 1);
  if (depth > kMaxDepth)
    reject(peek().loc,
           "blocks are nested more than " + Twine(kMaxDepth) + " deep");
  expect(":");
  if (!at(Token::Newline))
    return {Node::Block, peek(), parseStatement()};
  next();
  if (const Token &indent = next(); indent.kind != Token::Indent)
    reject(indent.loc, "expected an indented block");
  return parseStatements(Token::Dedent);
}

Node Parser::parseIf() {
  llvm::SaveAndRestore nested(depth, depth + 1);
  return {Node::If, next(), parseExpression(), parseBlock(), parseElse()};
}

Node Parser::parseElse() {
  if (at("elif"))
    return {Node::Block, peek(), parseIf()};
  return accept("else") ? parseBlock() : Node{Node::Block, peek()};
}

Node Parser::parseImport() {
  bool takesNames = next().text == "from";
  Node import{Node::Import, expectName()};
  if (takesNames) {
    expect("import");
    do
      import.add({Node::Name, expectName()});
    while (accept(","));
  }
  return import;
}

Node Parser::parseKernel() {
  Token header = expectName();
  Node kernel{Node::Kernel, header};
  kernel.add(at("[") ? parseParameters("[", "]") : Node{Node::Tuple, peek()});
  kernel.add(parseParameters("(", ")"));
  if (!accept("->"))
    failExpected("'->' and the kernel's outputs, as in -> (o: f16[N, D])");
  kernel.add(parseParameters("(", ")"));
  header.text =
      StringRef(header.text.data(), peek().text.data() - header.text.data());
  kernel.add(parseBlock());
  kernel.add({Node::String, header});
  return kernel;
}

/// Also parses an expression that stands alone.
Node Parser::parseAssignment() {
  Node target = parseTuple();
  if (!at(Token::Symbol) || !peek().text.ends_with("="))
    return target;
  Token op = next();
  Node value = parseTuple();
  op.text = op.text.drop_back();
  if (!op.text.empty())
    value = {Node::Binary, op, target, std::move(value)};
  return {Node::Assign, op, std::move(target), std::move(value)};
}

Node Parser::parseStatement() {
  if (at("if"))
    return parseIf();
  if (accept("kernel"))
    return parseKernel();
  if (accept("def"))
    return {Node::Def, expectName(), parseParameters("(", ")"), parseBlock()};
  if (at("for")) {
    Node loop{Node::For, next(), parseTuple()};
    expect("in");
    loop.add(parseExpression());
    loop.add(parseBlock());
    return loop;
  }
  if (at("while") || at("break") || at("continue"))
    reject(peek().loc,
           "there is no '" + peek().text +
               "'; loop with 'for' over tiles() or range(), and use 'if'");
  if (at("import") || at("from"))
    return endLine(parseImport());
  if (at("assert"))
    return endLine({Node::Assert, next(), parseExpression(), parseAfter(",")});
  if (at("return"))
    return endLine(
        {Node::Return, next(), at(Token::Newline) ? absent() : parseTuple()});
  return endLine(at("pass") ? Node{Node::Block, next()} : parseAssignment());
}

Node Parser::parseStatements(Token::Kind end) {
  Node block{Node::Block, peek()};
  while (!at(end))
    block.add(parseStatement());
  next();
  return block;
}

Node attn::frontend::parseFile(StringRef source, StringAttr file) {
  return Parser(tokenize(source, file)).parseStatements(Token::End);
}

Node attn::frontend::parseExpression(StringRef source, StringAttr file) {
  return Parser(tokenize(source, file)).parseLoneExpression();
}
