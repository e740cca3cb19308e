//===- Syntax.h - Tokens and syntax trees of .attn source -------*- C++ -*-===//

#ifndef ATTN_LIB_FRONTEND_SYNTAX_H
#define ATTN_LIB_FRONTEND_SYNTAX_H

#include "mlir/IR/Diagnostics.h"

#include <vector>

namespace mlir::attn::frontend {

/// The first error ends the frontend's work. Its entry points catch this.
struct Rejected {};

[[noreturn]] inline void reject(Location loc, const Twine &message) {
  emitError(loc, message);
  throw Rejected();
}

struct Token {
  enum Kind : uint8_t {
    Name,
    Integer,
    Real,
    String,
    Symbol,
    Newline,
    Indent,
    Dedent,
    End
  };
  Kind kind;
  StringRef text;
  Location loc;
};

/// Each kind lists its children. `text` is the name, literal or operator.
struct Node {
  enum Kind : uint8_t {
    Absent,
    Name,
    Integer,
    Real,
    String,
    Unary,       // operand
    Binary,      // left, right
    Conditional, // if true, condition, if false
    Member,      // object
    Call,        // callee, arguments...
    Keyword,     // value
    Subscript,   // object, indices...
    Slice,       // start, stop, step
    Tuple,       // items...
    Block,       // statements...
    Assign,      // target, value
    For,         // target, iterable, block
    If,          // condition, block, block
    Assert,      // condition, message
    Return,      // value
    Import,      // names taken from the module...
    Parameter,   // type, default
    Def,         // tuple of parameters, block
    Kernel,      // tuples of parameters, inputs and outputs, block, header
  };

  template <typename... Nodes>
  Node(Kind kind, const Token &token, Nodes... nodes)
      : kind(kind), text(token.text), loc(token.loc) {
    (add(std::move(nodes)), ...);
  }
  void add(Node child);

  const Node &operator[](size_t index) const { return children[index]; }
  explicit operator bool() const { return kind != Absent; }

  Kind kind;
  StringRef text;
  Location loc;
  std::vector<Node> children;
  unsigned height = 1;
};

inline bool isOptional(const Node &parameter) {
  return parameter[1].kind == Node::Name && parameter[1].text == "None";
}

/// The results point into `source`.
std::vector<Token> tokenize(StringRef source, StringAttr file);
Node parseFile(StringRef source, StringAttr file);
Node parseExpression(StringRef source, StringAttr file);

} // namespace mlir::attn::frontend

#endif // ATTN_LIB_FRONTEND_SYNTAX_H
