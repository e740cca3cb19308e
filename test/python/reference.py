"""Runs a kernel's body as Python. It shares nothing with the compiler.

Integers are NumPy's. Floats are PyTorch's float64, so autograd gives their gradients.
A range holds only the positions that exist, and an open size is as long as its loop.
"""

import ast
import itertools
import math

import numpy as np
import torch


class Range(np.ndarray):
    """A column of positions."""

    start = property(lambda self: int(self[0, 0]))
    stop = property(lambda self: int(self[-1, 0]) + 1)

    def __array_ufunc__(self, ufunc, method, *inputs, **named):
        return getattr(ufunc, method)(*map(np.asarray, inputs), **named)

    T = property(lambda self: np.asarray(self).T)


def span(start, stop):
    return np.arange(start, stop)[:, None].view(Range)


def tiles(start, stop=None, size=None):
    start, stop = (0, start) if stop is None else (start, stop)
    size = size or max(stop - start, 1)
    return [span(first, min(first + size, stop)) for first in range(start, stop, size)]


def tile(start, stop, size):
    return span(start, min(start + size, stop))


class Tensor:
    def __init__(self, array):
        self.array, self.is_written = array, np.zeros(array.shape, bool)

    def _locate(self, indices):
        """Index arrays that broadcast to the tile."""
        indices = list(indices) if isinstance(indices, tuple) else [indices]
        sides = [i for i, index in enumerate(indices) if isinstance(index, Range | slice)]
        is_gather = any(type(index) is np.ndarray for index in indices)
        for i in sides:
            is_across = i != sides[0] or (is_gather and isinstance(indices[i], slice))
            column = np.arange(self.array.shape[i])[indices[i]].reshape(-1, 1)
            indices[i] = column.T if is_across else column
        return tuple(indices)

    def __getitem__(self, indices):
        return self.array[self._locate(indices)]

    def __setitem__(self, indices, value):
        self.array[self._locate(indices)] = value
        self.is_written[self._locate(indices)] = True


def paged(cache, table):
    pages = cache.array[table.array]
    return Tensor(pages.reshape(len(pages), -1, pages.shape[-1]))


class Softmax:
    def __init__(self, rows):
        self.top, self.total = zeros(rows, 1) - 1e30, zeros(rows, 1)

    def step(self, scores, acc):
        top = self.top.maximum(scores.amax(1, True)).detach()
        weights, factor = (scores - top).exp(), (self.top - top).exp()
        self.top, self.total = top, self.total * factor + weights.sum(1, True)
        return weights, acc * factor

    def normalize(self, acc):
        return acc / torch.where(self.total == 0, 1, self.total)


def real(x):
    return x if torch.is_tensor(x) else torch.tensor(np.array(x), dtype=torch.double)


def rounding(dtype):
    return lambda x: real(x) + (real(x).to(dtype).double() - real(x)).detach()


def gather(tile, index, axis):
    return tile.gather(axis, real(index).long().expand(len(tile), -1))


def either(on_floats, on_integers):
    return lambda x, y: (on_floats if torch.is_tensor(x) else on_integers)(x, y)


def reducing(function):
    return lambda x, axis: function(x, axis, keepdim=True)


def zeros(*sides):
    shape = [side if isinstance(side, int) else len(side) for side in sides]
    return torch.zeros(shape, dtype=torch.double)


def parallel(*loops):
    loops = [loop if isinstance(loop, list) else range(loop) for loop in loops]
    return loops[0] if len(loops) == 1 else itertools.product(*loops)


BUILTINS = {
    **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "log1p", "erf", "sigmoid")},
    "sum": reducing(torch.sum),
    "max": reducing(torch.amax),
    "min": reducing(torch.amin),
    "any": np.any,
    "all": np.all,
    "maximum": either(torch.maximum, np.maximum),
    "minimum": either(torch.minimum, np.minimum),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "where": lambda mask, x, y: torch.where(torch.tensor(np.array(mask)), real(x), real(y)),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "f32": real,
    "arange": lambda count: span(0, count),
    "split": lambda items: items,
    "dot": torch.matmul,
    "online_softmax": Softmax,
    "inf": math.inf,
    **{function.__name__: function for function in (tile, tiles, paged, gather, zeros, parallel)},
}


class Unchanging(ast.NodeTransformer):
    """`x += y` makes a new tile, where PyTorch would change the old one."""

    def visit_AugAssign(self, node):
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        return ast.Assign([node.target], ast.BinOp(old, node.op, node.value))


def run(body, dtype, names):
    """`names` has sizes and tensors. Gives the tensors, of which the outputs have been written."""
    tensors = {name: Tensor(x) for name, x in names.items() if not isinstance(x, int)}
    code = compile(ast.fix_missing_locations(Unchanging().visit(ast.parse(body))), "body", "exec")
    exec(code, {**BUILTINS, "T": rounding(dtype), **names, **tensors})
    return tensors
