//===- Parser.cpp - Recursive descent over tokens -------------------------===//
//
// The first error jumps to the end of the input, so every rule then returns at
// once and none has to check for failure.
//
//===----------------------------------------------------------------------===//

#include "Syntax.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn::frontend;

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

  Node parseFile();
  Node parseLoneExpression();
  bool hasFailed = false;

private:
  const Token &peek() const { return tokens.front(); }
  const Token &next();
  bool at(StringRef text) const {
    return peek().kind != Token::String && peek().text == text;
  }
  bool accept(StringRef text);
  void expect(StringRef text);
  void expectLineEnd();
  const Token &expectName();
  void fail(const Twine &message);
  void failExpected(const Twine &what);
  Node absent() const { return {Node::Absent, "", peek().loc}; }
  void add(Node &parent, Node child);
  template <typename... Nodes>
  Node make(Node::Kind kind, const Token &token, Nodes... children) {
    Node node{kind, token.text, token.loc};
    (add(node, std::move(children)), ...);
    return node;
  }
  void parseList(Node &parent, StringRef close, Node (Parser::*parseItem)());

  Node parseAtom();
  Node parseArgument();
  Node parseIndex();
  Node parsePostfix();
  Node parseOperators(int lowest);
  Node parseExpression();
  Node parseTuple();
  Node parseParameter();
  Node parseParameters(StringRef open, StringRef close);
  Node parseBlock();
  Node parseIf();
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

const Token &Parser::next() {
  const Token &token = peek();
  if (tokens.size() > 1)
    tokens = tokens.drop_front();
  return token;
}

bool Parser::accept(StringRef text) {
  if (!at(text))
    return false;
  next();
  return true;
}

void Parser::fail(const Twine &message) {
  if (!hasFailed)
    emitError(peek().loc, message);
  hasFailed = true;
  tokens = tokens.take_back();
}

void Parser::failExpected(const Twine &what) {
  if (peek().kind == Token::Indent)
    fail("this line is indented, but no block starts before it");
  else if (peek().text.empty())
    fail("expected " + what + " before the end of the line");
  else
    fail("expected " + what + ", not '" + peek().text + "'");
}

void Parser::expect(StringRef text) {
  if (!accept(text))
    failExpected("'" + text + "'");
}

void Parser::expectLineEnd() {
  if (peek().kind != Token::Newline)
    failExpected("the end of the line");
  next();
}

const Token &Parser::expectName() {
  if (peek().kind != Token::Name || isReserved(peek().text))
    failExpected("a name");
  return next();
}

void Parser::add(Node &parent, Node child) {
  parent.height = std::max(parent.height, child.height + 1);
  parent.children.push_back(std::move(child));
  if (parent.height > kMaxDepth)
    fail("this is nested more than " + Twine(kMaxDepth) +
         " deep; name some of its parts");
}

void Parser::parseList(Node &parent, StringRef close,
                       Node (Parser::*parseItem)()) {
  while (!at(close) && !hasFailed) {
    add(parent, (this->*parseItem)());
    if (!accept(",") && !at(close))
      failExpected("',' or '" + close + "'");
  }
  next();
}

//===----------------------------------------------------------------------===//
// Expressions
//===----------------------------------------------------------------------===//

Node Parser::parseAtom() {
  if (peek().kind == Token::Integer)
    return make(Node::Integer, next());
  if (peek().kind == Token::Real)
    return make(Node::Real, next());
  if (peek().kind == Token::String)
    return make(Node::String, next());
  if (peek().kind == Token::Name && !isReserved(peek().text))
    return make(Node::Name, next());
  if (!accept("(")) {
    failExpected("a value");
    return absent();
  }
  Node inner = parseTuple();
  expect(")");
  return inner;
}

Node Parser::parseArgument() {
  if (peek().kind != Token::Name || tokens[1].kind != Token::Symbol ||
      tokens[1].text != "=")
    return parseExpression();
  const Token &name = next();
  next();
  return make(Node::Keyword, name, parseExpression());
}

Node Parser::parseIndex() {
  Node start = at(":") ? absent() : parseExpression();
  if (!at(":"))
    return start;
  const Token &colon = next();
  auto parseBound = [&] {
    return at(",") || at("]") || at(":") ? absent() : parseExpression();
  };
  Node stop = parseBound();
  if (at(":"))
    next();
  return make(Node::Slice, colon, std::move(start), std::move(stop),
              parseBound());
}

Node Parser::parsePostfix() {
  const Token &start = peek();
  Node node = parseAtom();
  while (at("(") || at("[") || at(".")) {
    StringRef opener = next().text;
    if (opener == ".") {
      node = make(Node::Member, expectName(), std::move(node));
    } else if (opener == "(") {
      node = make(Node::Call, start, std::move(node));
      parseList(node, ")", &Parser::parseArgument);
    } else {
      node = make(Node::Subscript, start, std::move(node));
      parseList(node, "]", &Parser::parseIndex);
    }
  }
  return node;
}

Node Parser::parseOperators(int lowest) {
  llvm::SaveAndRestore nested(depth, depth + 1);
  if (depth > kMaxDepth)
    fail("this is nested more than " + Twine(kMaxDepth) +
         " deep; name some of its parts");
  Node left = absent();
  if (at("-") || at("+") || at("~") || (at("not") && lowest <= Not)) {
    const Token &op = next();
    left = make(Node::Unary, op, parseOperators(op.text == "not" ? Not : Sign));
  } else {
    left = parsePostfix();
  }
  while (getPrecedence(peek()) >= lowest) {
    Precedence precedence = getPrecedence(peek());
    Token op = next();
    if (op.text == "is" && accept("not"))
      op.text = "is not";
    left = make(Node::Binary, op, std::move(left),
                parseOperators(precedence == Power ? Sign : precedence + 1));
    if (precedence == Comparison && getPrecedence(peek()) == Comparison)
      fail("comparisons do not chain, and '&' and '|' bind tighter than they "
           "do; write (a < b) & (b < c)");
  }
  return left;
}

Node Parser::parseExpression() {
  Node value = parseOperators(Or);
  if (!at("if"))
    return value;
  llvm::SaveAndRestore nested(depth, depth + 1);
  const Token &keyword = next();
  Node condition = parseOperators(Or);
  expect("else");
  return make(Node::Conditional, keyword, std::move(value),
              std::move(condition), parseExpression());
}

Node Parser::parseTuple() {
  const Token &start = peek();
  Node first = parseExpression();
  if (!at(","))
    return first;
  Node tuple = make(Node::Tuple, start, std::move(first));
  while (accept(",") && !at(")") && !at("=") && peek().kind != Token::Newline)
    add(tuple, parseExpression());
  return tuple;
}

//===----------------------------------------------------------------------===//
// Statements
//===----------------------------------------------------------------------===//

Node Parser::parseParameter() {
  Node parameter = make(Node::Parameter, expectName());
  add(parameter, accept(":") ? parseExpression() : absent());
  add(parameter, accept("=") ? parseExpression() : absent());
  return parameter;
}

Node Parser::parseParameters(StringRef open, StringRef close) {
  Node list = make(Node::Tuple, peek());
  expect(open);
  parseList(list, close, &Parser::parseParameter);
  return list;
}

Node Parser::parseBlock() {
  llvm::SaveAndRestore nested(depth, depth + 1);
  if (depth > kMaxDepth)
    fail("blocks are nested more than " + Twine(kMaxDepth) + " deep");
  expect(":");
  Node block = make(Node::Block, peek());
  if (peek().kind != Token::Newline) {
    if (!hasFailed)
      add(block, parseStatement());
    return block;
  }
  next();
  if (peek().kind != Token::Indent)
    fail("expected an indented block");
  next();
  while (peek().kind != Token::Dedent && !hasFailed)
    add(block, parseStatement());
  next();
  return block;
}

Node Parser::parseIf() {
  llvm::SaveAndRestore nested(depth, depth + 1);
  Node branch = make(Node::If, next());
  add(branch, parseExpression());
  add(branch, parseBlock());
  Node otherwise = make(Node::Block, peek());
  if (at("elif"))
    add(otherwise, parseIf());
  else if (accept("else"))
    otherwise = parseBlock();
  add(branch, std::move(otherwise));
  return branch;
}

Node Parser::parseImport() {
  bool takesNames = next().text == "from";
  Node import = make(Node::Import, expectName());
  if (takesNames) {
    expect("import");
    do
      add(import, make(Node::Name, expectName()));
    while (accept(","));
  }
  expectLineEnd();
  return import;
}

Node Parser::parseKernel() {
  next();
  Token header = expectName();
  Node kernel = make(Node::Kernel, header);
  add(kernel, at("[") ? parseParameters("[", "]") : make(Node::Tuple, peek()));
  add(kernel, parseParameters("(", ")"));
  if (!accept("->"))
    failExpected("'->' and the kernel's outputs, as in -> (o: f16[N, D])");
  add(kernel, parseParameters("(", ")"));
  if (at(":"))
    header.text =
        StringRef(header.text.data(), peek().text.data() - header.text.data());
  add(kernel, parseBlock());
  add(kernel, make(Node::String, header));
  return kernel;
}

/// Also parses an expression that stands alone.
Node Parser::parseAssignment() {
  Node target = parseTuple();
  if (peek().kind != Token::Symbol || !peek().text.ends_with("="))
    return target;
  Token op = next();
  Node value = parseTuple();
  op.text = op.text.drop_back();
  if (!op.text.empty())
    value = make(Node::Binary, op, target, std::move(value));
  return make(Node::Assign, op, std::move(target), std::move(value));
}

Node Parser::parseStatement() {
  if (at("if"))
    return parseIf();
  if (at("kernel"))
    return parseKernel();
  if (at("import") || at("from"))
    return parseImport();
  if (at("while") || at("break") || at("continue"))
    fail("there is no '" + peek().text +
         "'; loop with 'for' over tiles() or range(), and use 'if'");
  if (accept("def")) {
    Node def = make(Node::Def, expectName());
    add(def, parseParameters("(", ")"));
    add(def, parseBlock());
    return def;
  }
  if (at("for")) {
    Node loop = make(Node::For, next());
    add(loop, parseTuple());
    expect("in");
    add(loop, parseExpression());
    add(loop, parseBlock());
    return loop;
  }
  Node statement = absent();
  if (at("assert")) {
    statement = make(Node::Assert, next());
    add(statement, parseExpression());
    add(statement, accept(",") ? parseExpression() : absent());
  } else if (at("return")) {
    statement = make(Node::Return, next());
    add(statement, peek().kind == Token::Newline ? absent() : parseTuple());
  } else {
    statement = at("pass") ? make(Node::Block, next()) : parseAssignment();
  }
  expectLineEnd();
  return statement;
}

Node Parser::parseFile() {
  Node file = make(Node::Block, peek());
  while (peek().kind != Token::End)
    add(file, parseStatement());
  return file;
}

Node Parser::parseLoneExpression() {
  Node value = parseExpression();
  expectLineEnd();
  return value;
}

static std::optional<Node> parseWith(Node (Parser::*rule)(), StringRef source,
                                     StringAttr file) {
  FailureOr<std::vector<Token>> tokens = tokenize(source, file);
  if (failed(tokens))
    return std::nullopt;
  Parser parser(*tokens);
  Node node = (parser.*rule)();
  return parser.hasFailed ? std::nullopt : std::optional(std::move(node));
}

std::optional<Node> attn::frontend::parseFile(StringRef source,
                                              StringAttr file) {
  return parseWith(&Parser::parseFile, source, file);
}

std::optional<Node> attn::frontend::parseExpression(StringRef source,
                                                    StringAttr file) {
  return parseWith(&Parser::parseLoneExpression, source, file);
}
