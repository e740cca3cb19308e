"""Gathers a Python function, its helpers and its constants into one .attn source.

Nothing here knows what the code means. Each piece is copied to its own line and column, under a
`#line` that names its file, and the frontend reads the result as it reads any other source.
"""

import ast
import builtins
import functools
import itertools
import json
import linecache
import math
import numbers
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .errors import CompileError, Error
from .symbols import Parameter, Size, Symbol
from .tensors import type_name

_MISSING = object()
# The language has Python's own with the same meaning.
_ALIKE = {
    **dict.fromkeys(
        ["abs", "all", "any", "bool", "max", "min", "print", "range", "reversed", "round", "sum"],
        builtins,
    ),
    **dict.fromkeys(
        ["ceil", "cos", "erf", "exp", "floor", "log", "log1p", "log2", "sin", "sqrt", "tanh"], math
    ),
}


class Reference(NamedTuple):
    """A name from around a function, with the attributes that follow it."""

    scope: Any
    names: tuple[str, ...]

    def read(self) -> object:
        if isinstance(self.scope, dict):
            value = self.scope.get(self.names[0], _MISSING)
        else:
            try:
                value = self.scope.cell_contents
            except ValueError:
                value = _MISSING
        for name in self.names[1:]:
            value = getattr(value, name, _MISSING)
        return value


class Definition(NamedTuple):
    path: str
    lines: list[bytes]
    node: ast.FunctionDef


@functools.cache
def _read_definition(code: CodeType, file: str) -> Definition:
    """Once for each function, since its file may change later."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = shell and shell.compile.format_code_name(file)
    try:
        nodes = list(ast.walk(ast.parse("".join(lines))))
    except SyntaxError:
        nodes = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return Definition(" ".join(cell or [file]), [x.encode() for x in lines], node)
    raise Error(
        f"cannot read the source of '{code.co_name}' from {file}; write it with 'def' in a file or "
        "a notebook's cell without %%time, or give its text to attn.compile"
    )


def read_outer_locals(function: FunctionType, frame: FrameType | None) -> dict[str, object]:
    """A closure lacks the variables that only a function's annotations and defaults use."""
    code, found = function.__code__, dict[str, object]()
    while frame:
        if any(each is code for each in frame.f_code.co_consts):
            code = frame.f_code
            found = found if frame.f_locals is frame.f_globals else {**frame.f_locals, **found}
        frame = frame.f_back
    header = _read_definition(function.__code__, function.__code__.co_filename).node.args
    used = {node.id for node in ast.walk(header) if isinstance(node, ast.Name)}
    return {name: value for name, value in found.items() if name in used}


def _spell_constant(value: object) -> str | None:
    value = getattr(value, "attn_builtin", value) if callable(value) else value
    name = getattr(value, "__name__", "")
    if isinstance(value, Symbol):
        return value.name if value.name.isidentifier() else None
    if isinstance(name, str) and getattr(_ALIKE.get(name), name, _MISSING) is value:
        return name
    if value is None or type(value).__name__ in ("bool", "bool_"):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).replace("nan", "inf - inf")
    is_type = isinstance(value, type) or type(value).__name__.lower().endswith("dtype")
    return type_name(value) if is_type else None


def _spell_default(parameter: Parameter) -> str:
    if parameter.default is None:
        return parameter.name
    try:
        is_text = isinstance(parameter.default, str)
        text = parameter.default if is_text else _spell_constant(parameter.default)
        return f"{parameter.name} = {ast.unparse(ast.parse(str(text or ''), mode='eval'))}"
    except SyntaxError:
        raise Error(
            f"the default of the parameter '{parameter.name}' must be a number, a truth value, a "
            f"type or an expression in a string, not {parameter.default!r}"
        ) from None


class Capture:
    def __init__(self, function: FunctionType, outer: Mapping[str, object]) -> None:
        # What the source was made from, to tell when it is out of date.
        self.references: list[tuple[Reference, object]] = []
        # For an attribute that is not there yet.
        self.problem: CompileError | None = None
        self.parameters: dict[str, Parameter] = {}
        self._lines: dict[str, dict[int, bytes]] = {}
        # The file's names, each with the source of its value or with its helper.
        self._meanings: dict[str, object] = {function.__name__: function}
        self._waiting: list[tuple[str, FunctionType]] = []
        self._aliases: list[str] = []
        self._constants: list[str] = []
        kernel = _Copy(self, function, outer).write(function.__name__)
        helpers = []
        for name, helper in self._waiting:
            helpers.append(_Copy(self, helper, None).write(name))
        # An alias comes before whatever hides its builtin.
        self.text = "".join([*self._aliases, *self._constants, *helpers, kernel])

    def keep_lines(self, definition: Definition) -> None:
        own, node = self._lines.setdefault(definition.path, {}), definition.node
        own.update(enumerate(definition.lines[node.lineno - 1 : node.end_lineno], node.lineno))

    @property
    def files(self) -> dict[str, str]:
        """For messages: the lines that were copied, and nothing else of their files."""
        return {
            path: b"".join(own.get(i + 1, b"\n") for i in range(max(own))).decode()
            for path, own in self._lines.items()
        }

    def declare(self, wanted: str, meaning: object, taken: set[str]) -> str:
        """Gives the meaning a name that neither a variable nor another meaning has."""
        names = itertools.chain([wanted], (f"{wanted}_{i}" for i in itertools.count(2)))
        name = next(
            x for x in names if x not in taken and self._meanings.get(x, meaning) == meaning
        )
        if name not in self._meanings:
            if isinstance(meaning, FunctionType):
                self._waiting.append((name, meaning))
            elif isinstance(meaning, str) and meaning != name:
                lines = self._aliases if meaning.isidentifier() else self._constants
                lines.append(f"{name} = {meaning}\n")
        self._meanings[name] = meaning
        return name


class _Copy:
    """Writes one function. Only the kernel has `outer`."""

    def __init__(
        self, capture: Capture, function: FunctionType, outer: Mapping[str, object] | None
    ) -> None:
        self._capture, self._function, self._outer = capture, function, outer
        code = function.__code__
        self._path, self._original, self._node = definition = _read_definition(
            code, code.co_filename
        )
        capture.keep_lines(definition)
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._text, self._line = bytearray(), -1

    def _refuse(self, node: ast.expr | ast.arg | ast.stmt, message: str) -> CompileError:
        line, column = self._original[node.lineno - 1].decode().rstrip(), node.col_offset
        place = f"{self._path}:{node.lineno}:{column + 1}"
        return CompileError(f"{place}: error: {message}\n{line}\n{' ' * column}^")

    def _find_meaning(self, node: ast.expr, name: str, value: object) -> object:
        if isinstance(value, Size | Parameter):
            if self._outer is None:
                raise self._refuse(node, f"'{name}' is a kernel's own; pass it to this function")
            if isinstance(value, Parameter):
                self._capture.parameters[value.name] = value
            return Size(value.name)
        if text := _spell_constant(value):
            return text
        if isinstance(value, FunctionType) and value.__name__ != "<lambda>":
            return value
        advice = (
            "make it an input of the kernel"
            if hasattr(value, "shape")
            else "a kernel can use numbers, types, helpers written with 'def' and attn.language"
        )
        raise self._refuse(node, f"'{name}' is a {type(value).__name__}; {advice}")

    def _resolve(self, node: ast.expr, names: list[str], is_header: bool) -> str:
        root, scope = names[0], self._function.__globals__
        if root in self._cells:
            scope = self._cells[root]  # type: ignore[assignment]
        elif is_header and self._outer and root in self._outer:
            scope = dict(self._outer)
        value = (reference := Reference(scope, tuple(names))).read()
        if value is _MISSING and len(names) > 1:
            self._capture.problem = self._refuse(node, f"'{'.'.join(names)}' is not defined")
        if not isinstance(getattr(value, "attn_builtin", value), Symbol):
            self._capture.references.append((reference, value))
        # The frontend knows a name that Python lacks, or else it says so.
        is_known = value is not _MISSING
        meaning = self._find_meaning(node, ".".join(names), value) if is_known else "_".join(names)
        wanted = meaning.name if isinstance(meaning, Size) else "_".join(names)
        return self._capture.declare(wanted, meaning, self._locals)

    def _list_edits(self, node: ast.AST, is_header: bool) -> Iterator[tuple[ast.expr, str]]:
        root, names = node, list[str]()
        while isinstance(root, ast.Attribute):
            names.insert(0, root.attr)
            root = root.value
        if isinstance(root, ast.Name) and (is_header or root.id not in self._locals):
            assert isinstance(node, ast.expr)
            yield node, self._resolve(node, [root.id, *names], is_header)
        elif isinstance(node, ast.AnnAssign):
            target = node.target
            span = {"lineno": target.end_lineno, "col_offset": target.end_col_offset}
            end = {key: getattr(node.annotation, key) for key in ("end_lineno", "end_col_offset")}
            yield ast.expr(**span, **end), ""  # type: ignore[arg-type]
            yield from self._list_edits(node.value or target, is_header)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._list_edits(child, is_header)

    def _copy(self, nodes: list[Any], is_header: bool) -> bytes:
        """The text from the first node to the last, with its outer names replaced."""
        first, last = nodes[0], nodes[-1]
        lines = self._original[first.lineno - 1 : last.end_lineno]
        starts = [0, *itertools.accumulate(map(len, lines))]

        def locate(node: Any) -> tuple[int, int]:
            start, end = starts[node.lineno - first.lineno], starts[node.end_lineno - first.lineno]
            return start + node.col_offset, end + node.end_col_offset

        text = b"".join(lines)[: locate(last)[1]]
        edits = [(locate(x), new) for node in nodes for x, new in self._list_edits(node, is_header)]
        for (start, end), new in sorted(edits, reverse=True):
            *ended, rest = text[start:end].split(b"\n")
            filling = b"\\\n" * len(ended) + b" " * (len(rest) - (0 if ended else len(new)))
            text = text[:start] + new.encode() + filling + text[end:]
        return text[locate(first)[0] :]

    def _start_line(self, line: int) -> None:
        self._text += b"\n" if self._text else b""
        if line != self._line + 1:
            path = self._path.encode(errors="replace").decode()
            self._text += f"#line {line} {json.dumps(path, ensure_ascii=False)}\n".encode()
        self._line = line

    def _put(self, node: ast.expr | ast.arg, text: bytes) -> None:
        """Within brackets, where a line may end anywhere."""
        column = len(self._text) - self._text.rfind(b"\n") - 1
        if node.lineno != self._line or node.col_offset < column:
            self._start_line(node.lineno)
            column = 0
        self._text += b" " * (node.col_offset - column) + text
        self._line += text.count(b"\n")

    def _write_arguments(self, arguments: list[ast.arg], defaults: list[Any]) -> None:
        defaults = [None] * (len(arguments) - len(defaults)) + defaults
        values = self._function.__kwdefaults__ or {}
        positional = [*self._node.args.posonlyargs, *self._node.args.args]
        pairs = zip(positional[::-1], (self._function.__defaults__ or ())[::-1], strict=False)
        values = {**values, **{argument.arg: value for argument, value in pairs}}
        for i, (argument, default) in enumerate(zip(arguments, defaults, strict=True)):
            self._text += b"," if i else b""
            self._put(argument, argument.arg.encode())
            if argument.annotation and self._outer is not None:
                self._text += b":"
                kind = argument.annotation
                if isinstance(kind, ast.BinOp) and ast.unparse(kind).endswith(" | None"):
                    kind = kind.left
                self._put(kind, self._copy([kind], True))
            if default and self._outer is not None:
                self._text += b"="
                self._put(default, self._copy([default], True))
            elif default:
                meaning = self._find_meaning(default, argument.arg, values[argument.arg])
                self._text += b"="
                self._put(
                    default, self._capture.declare(argument.arg, meaning, self._locals).encode()
                )

    def write(self, name: str) -> str:
        node, arguments, is_kernel = self._node, self._node.args, self._outer is not None
        if starred := arguments.vararg or arguments.kwarg:
            raise self._refuse(starred, "each argument needs a name of its own")
        if is_kernel and not arguments.kwonlyargs:
            raise self._refuse(
                node, "a kernel's outputs follow a '*', as in (x: f32[N], *, y: f32[N])"
            )
        self._start_line(node.lineno)
        self._text += b"%s %s" % (b"kernel" if is_kernel else b"def", name.encode())
        after_name = len(self._text)
        self._text += b"("
        inputs = [*arguments.posonlyargs, *arguments.args]
        self._write_arguments(inputs, arguments.defaults)
        self._text += b") -> (" if is_kernel else b"," * bool(inputs and arguments.kwonlyargs)
        self._write_arguments(arguments.kwonlyargs, arguments.kw_defaults)
        self._text += b"):"
        body = node.body[1:] if ast.get_docstring(node) is not None else node.body
        if body:
            self._start_line(body[0].lineno)
            before = self._original[body[0].lineno - 1][: body[0].col_offset]
            self._text += before if before.isspace() else b" " * len(before)
        self._text += self._copy(body, False) if body else b" pass"
        if is_kernel and (used := sorted(self._capture.parameters.values(), key=lambda x: x.order)):
            # The line starts anew, so that the arguments keep their columns.
            listed, directive = ", ".join(map(_spell_default, used)), self._text.split(b"\n")[0]
            opening = b"[%s](\n%s\n" % (listed.encode(), directive)
            indent = after_name - len(directive)
            self._text[after_name : after_name + 1] = opening + b" " * indent
        return self._text.decode() + "\n"
