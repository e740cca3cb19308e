"""Runs a kernel's body as Python, on NumPy in float64. It shares nothing with the compiler.

A range holds only the positions that exist, and an open size is as long as its loop.
"""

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


class Tensor:
    def __init__(self, array):
        self.array = array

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


def paged(cache, table):
    pages = cache.array[table.array]
    return Tensor(pages.reshape(len(pages), -1, pages.shape[-1]))


class Softmax:
    def __init__(self, rows):
        self.top, self.total = np.full((len(rows), 1), -1e30), np.zeros((len(rows), 1))

    def step(self, scores, acc):
        top = np.maximum(self.top, scores.max(1, keepdims=True))
        weights, factor = np.exp(scores - top), np.exp(self.top - top)
        self.top, self.total = top, self.total * factor + weights.sum(1, keepdims=True)
        return weights, acc * factor

    def normalize(self, acc):
        return acc / np.where(self.total == 0, 1, self.total)


def gather(tile, index, axis):
    index = np.broadcast_to(index, (len(tile), index.shape[1]))
    return np.take_along_axis(tile, index, axis)


def rounding(dtype):
    return lambda x: torch.tensor(np.asarray(x)).to(dtype).double().numpy()


def reducing(function):
    return lambda x, axis=None: function(np.asarray(x), axis, keepdims=axis is not None)


def zeros(*sides):
    return np.zeros([side if isinstance(side, int) else len(side) for side in sides])


BUILTINS = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "exp", "log1p", "sqrt", "where")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "cumsum")},
    **{name: reducing(getattr(np, name)) for name in ("sum", "max", "min", "any", "all", "argmax")},
    "erf": lambda x: torch.tensor(x).erf().numpy(),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "f32": lambda x: np.asarray(x, dtype=float),
    "arange": lambda count: span(0, count),
    "parallel": lambda *items: items[0]
    if len(items) == 1
    else itertools.product(range(items[0]), items[1]),
    "split": lambda items: items,
    "dot": np.matmul,
    "online_softmax": Softmax,
    "inf": math.inf,
    **{function.__name__: function for function in (tiles, paged, gather, zeros)},
}


def run(body, dtype, names):
    """`names` has sizes and tensors. The outputs among them are written in place."""
    tensors = {name: Tensor(x) for name, x in names.items() if isinstance(x, np.ndarray)}
    exec(body, {**BUILTINS, "T": rounding(dtype), **names, **tensors})
