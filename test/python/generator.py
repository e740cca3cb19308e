"""Draws valid programs of any shape, whose results do not depend on the open tile sizes.

Values stay near 1, and only exact ones are compared, so rounding cannot change much.
"""

import contextlib
import random
import textwrap
from dataclasses import dataclass

import numpy as np
import reference
import torch

PAGE, TABLE = 16, 50


@dataclass(frozen=True)
class Axis:
    # The loop variable, or None for a side of fixed size.
    name: str | None
    extent: str | int
    # Whether the program knows where it is cut.
    is_known: bool = True

    @property
    def index(self):
        return self.name or ":"

    @property
    def side(self):
        return self.name or self.extent

    @property
    def positions(self):
        return self.name or f"arange({self.extent})"


ONE = Axis(None, 1)


class Program:
    def __init__(self, seed, is_wide=False):
        """A wide program may have any width, other parallel loops, empty ones and repeated stores."""
        draw = self.draw = random.Random(seed)
        self.is_wide, self.repeats, self.count = is_wide, False, None
        self.dtype = draw.choice([torch.half] * 6 + [torch.bfloat16] * 3 + [torch.float])
        self.sizes = {
            name: draw.choice([draw.randint(1, 40), draw.randint(41, 280)]) for name in "MNK"
        }
        self.sizes |= {"B": 2, "C": 2, "P": 2 * 18, "L": 18}
        self.fixed = [
            Axis(None, draw.choice(each)) for each in ([16, 32, 64, 128], [5, 24, 40, 64])
        ]
        if self.widens(0.4):
            self.fixed[0] = Axis(None, draw.randint(4, draw.choice([64, 128, 128, 256])))
        self.batch = ["B"] if draw.random() < 0.6 else []
        self.inputs, self.outputs, self.values = {}, {}, []
        self.lines, self.top, self.ranges, self.depth, self.names = [], [], [], 0, 0
        with self.enter_parallel() as rows:
            for _ in range(draw.choice([1, 1, 2])):
                draw.choice([self.add_loop] * 4 + [self.add_plain])(rows)
        self.body = "\n".join(self.top + self.lines) + "\n"

    def widens(self, chance):
        return self.is_wide and self.draw.random() < chance

    def number_batch(self):
        """The parallel indices and their counts, and the lines that make `b` and `c` of them."""
        if not self.batch:
            return [], [], []
        if not self.widens(0.6):
            return ["b"], ["B"], []
        kind = self.draw.choice(["flat", "backwards", "twice", "listed"])
        self.repeats |= kind in ("twice", "listed")
        if kind == "flat":
            self.batch = ["B", "C"]
            return ["n"], ["B * C"], ["b, c = n // C, n % C"]
        if kind == "listed":
            self.inputs["listed"] = "i32", [3]
            return ["n"], ["3"], ["b = listed[n] % B"]
        if kind == "twice":
            return ["n"], ["2 * B"], [self.draw.choice(["b = n // 2", "b = n % B"])]
        return ["n"], ["B"], ["b = B - 1 - n"]

    def cut_rows(self, rows):
        """Another outer index and its count, if any, and the rows as a loop's or as one tile."""
        kind = self.draw.choice(["packed", "chunks", "windows", "last"]) if self.widens(0.4) else ""
        if kind in ("windows", "last"):
            self.repeats, rows = True, Axis(rows.name, "M", is_known=False)
        if kind == "packed":
            self.inputs["offsets"] = "i32", [4]
            return rows, ["3"], self.spell_tiles(rows, "offsets[p], offsets[p + 1]")
        if kind in ("chunks", "windows"):
            bounds = f"p * 90, minimum(p * 90 + {90 if kind == 'chunks' else 120}, M)"
            return rows, ["(M + 89) // 90"], self.spell_tiles(rows, bounds)
        if kind == "last":
            return rows, ["(M + 63) // 64"], "tile(maximum(minimum(p * 64, M - 64), 0), M, size=64)"
        return rows, [], self.spell_tiles(rows, "M")

    @contextlib.contextmanager
    def enter_parallel(self):
        rows, more, tiles = self.cut_rows(self.make_range("M"))
        names, counts, lines = self.number_batch()
        names, counts = names + ["p"] * len(more), counts + more
        is_one = tiles.startswith("tile(")
        is_nested = not is_one and names and (more or self.widens(0.5))
        if not is_nested and not is_one:
            names, counts = [*names, rows.name], [*counts, tiles]
        with contextlib.ExitStack() as loops:
            header = f"for {', '.join(names)} in parallel({', '.join(counts)}):"
            loops.enter_context(self.block(header, rows))
            for line in lines + [f"{rows.name} = {tiles}"] * is_one:
                self.emit(line)
            if is_nested:
                loops.enter_context(self.block(f"for {rows.name} in parallel({tiles}):"))
            yield rows

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def block(self, header, *ranges):
        self.emit(header)
        outer = self.ranges, self.values
        self.depth, self.ranges, self.values = self.depth + 1, [*outer[0], *ranges], [*outer[1]]
        yield
        self.depth, (self.ranges, self.values) = self.depth - 1, outer

    def make_range(self, extent):
        return Axis(self.fresh("r"), extent, self.draw.random() < 0.4)

    def spell_tiles(self, axis, bounds):
        size = self.draw.choice([7, 16, 24, 33, 64, 64, 100, 128, 130])
        return f"tiles({bounds}, size={size})" if axis.is_known else f"tiles({bounds})"

    def place(self, tensors, dtype, *axes):
        """A place in an input or a new output."""
        shape = [*self.batch, *(axis.extent for axis in axes)]
        name = (
            self.fresh("y") if tensors is self.outputs else f"{dtype}_{'_'.join(map(str, shape))}"
        )
        tensors[name] = dtype, shape
        return f"{name}[{', '.join([*map(str.lower, self.batch), *(axis.index for axis in axes)])}]"

    def load(self, dtype, rows, cols):
        if ONE in (rows, cols):
            axis = cols if rows == ONE else rows
            return self.place(self.inputs, dtype, axis) + (".T" if rows == ONE else "")
        kind = self.draw.random()
        if kind < (0.6 if cols.name and not rows.name else 0.1):
            return self.load(dtype, cols, rows) + ".T"
        if kind > 0.92 and rows.name and not cols.name:
            self.inputs[name := f"{dtype}_table_{cols.extent}"] = dtype, [TABLE, cols.extent]
            return f"{name}[{self.load('i32', rows, ONE)}, :]"
        if kind > 0.84 and rows.name and not cols.name:
            self.inputs[name := self.fresh("pages")] = dtype, ["P", PAGE, cols.extent]
            self.inputs["order"] = "i32", ["B", "L"]
            self.top.append(f"all_{name} = paged({name}, order)")
            return f"all_{name}[{'b' if self.batch else 1}, {rows.name}, :]"
        return self.place(self.inputs, dtype, rows, cols)

    def integers(self, rows, cols):
        """Of just this shape."""
        i, j = rows.positions, cols.positions + ".T"
        step, n = self.draw.choice(["3", "32", "step"]), self.draw.randint(0, 90)
        own = [self.load("i32", rows, cols)] if self.draw.random() < 0.2 else []
        return self.draw.choice(
            [
                f"({i} - {j} + {n})",
                f"abs({i} - {j})",
                f"({i} // {step} - {j} // {step})",
                f"({i} % {step} - {j} % {step})",
                f"(({i} + {j}) % {step})",
                f"({i} ^ {j})",
                *own * 8,
            ]
        )

    def mask(self, rows, cols, depth=1):
        kind = self.draw.random()
        if depth and kind < 0.3:
            parts = [self.mask(rows, cols, depth - 1) for _ in range(2)]
            return f"({parts[0]} {self.draw.choice('&|^')} {self.draw.choice(['', '~'])}{parts[1]})"
        if kind > 0.85:
            return self.load("bool", rows, cols)
        if kind > 0.75 and ONE not in (rows, cols):
            return f"({self.load('i32', rows, ONE)} >= {self.load('i32', ONE, cols)})"
        relation = self.draw.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"({self.integers(rows, cols)} {relation} {self.draw.choice([0, 1, 2, 20, 'step'])})"

    def operand(self, rows, cols, depth):
        kind = self.draw.random()
        if kind < 0.65:
            return self.load("T", rows, cols)
        if kind < 0.7:
            return f"T(T({self.load('i8', rows, cols)}) / 64)"
        if kind < 0.8:
            return f"T({self.tile(cols, rows, depth)}).T"
        return f"T({self.tile(rows, cols, depth)})"

    def dot(self, rows, inner, cols, depth):
        return f"dot({self.operand(rows, inner, depth)}, {self.operand(inner, cols, depth)}) * 0.1"

    def leaf(self, rows, cols):
        known = [name for name, *shape in self.values if shape == [rows, cols]]
        kind = self.draw.random()
        if known and kind < 0.5:
            return self.draw.choice(known)
        if kind > 0.9:
            self.inputs["line"] = "f32", [TABLE]
            return f"line[{self.integers(rows, cols)} % {TABLE}]"
        if kind > 0.8:
            return f"sin(f32({self.integers(rows, cols)}))"
        return f"f32({self.load(self.draw.choice(['T', 'T', 'f32']), rows, cols)})"

    def tile(self, rows, cols, depth):
        """An f32 tile of just this shape."""
        draw = self.draw
        if depth <= 0:
            return self.leaf(rows, cols)

        def sub(rows=rows, cols=cols):
            return self.tile(rows, cols, depth - draw.randint(1, 2))

        inner = draw.choice(self.fixed * 2 + [each for each in self.ranges if each.is_known])
        reduction = draw.choice(["sum({}, axis={}) * 0.1", "max({}, axis={})", "min({}, axis={})"])
        function = ["tanh({})", "sigmoid({})", "erf({})", "cos({})", "log1p(abs({}))", "-{}"]
        ways = [
            lambda: draw.choice(function).format(sub()),
            lambda: f"({sub()} {draw.choice('+-')} {sub()})",
            lambda: f"maximum({sub()}, tanh({sub()}))",
            lambda: f"where({self.mask(rows, cols)}, {sub()}, {draw.choice(['0', '-1', '0'])})",
            lambda: f"({sub(cols, rows)}).T",
        ]
        if cols == ONE:
            ways += [lambda: f"({reduction.format(sub(rows, inner), 1)})"] * 3
        elif rows == ONE:
            ways += [lambda: f"({reduction.format(sub(inner, cols), 0)})"] * 3
        else:
            ways += [lambda: f"({self.dot(rows, inner, cols, depth - 2)})"] * 5
            ways += [
                lambda: f"({sub()} * tanh({draw.choice([sub(rows, ONE), sub(ONE, cols)])}))"
            ] * 2
        if cols.is_known and cols != ONE:
            ways.append(lambda: f"(cumsum({sub()}, axis=1) * 0.1)")
        if rows.is_known and rows != ONE:
            ways.append(lambda: f"(cumsum({sub()}, axis=0) * 0.1)")
        if ONE not in (rows, cols):
            choices, index = self.fixed[1], self.integers(rows, cols)
            ways.append(lambda: f"gather({sub(rows, choices)}, {index} % {choices.extent}, axis=1)")
        if not cols.name and cols != ONE:
            ways.append(lambda: f"concat(({sub()})[:, 1::2], ({sub()})[:, ::2], axis=1)")
            ways.append(lambda: f"concat(({sub()})[:, 3:], ({sub()})[:, :3], axis=1)")
        return draw.choice(ways)()

    def store(self, value, rows, cols, adds=False):
        dtype = "f32" if adds else self.draw.choice(["T", "f32"])
        place = self.place(self.outputs, dtype, *[axis for axis in (rows, cols) if axis != ONE])
        if not adds and self.widens(0.1):
            self.emit(f"{place} = {dtype}({self.tile(rows, cols, 1)})")
        self.emit(f"{place} {'+' * adds}= {dtype}({value})")

    def add_value(self, rows):
        cols = self.draw.choice([*self.fixed, ONE])
        self.emit(f"{(name := self.fresh('x'))} = {self.tile(rows, cols, 2)}")
        self.values.append((name, rows, cols))
        return self.values[-1]

    def add_plain(self, rows):
        self.store(*self.add_value(rows))

    def make_sum(self, rows):
        """Something to carry: its name, its kind and its shape."""
        kind = self.draw.choice(["dot", "dot", "softmax", "softmax", "sum", "max", "state"])
        cols = ONE if kind in ("sum", "max") else self.draw.choice(self.fixed)
        name, rows = self.fresh("acc"), self.fixed[1] if kind == "state" else rows
        self.emit(f"{name} = zeros({rows.side}, {cols.side})")
        if kind == "softmax":
            self.emit(f"{name}_softmax = online_softmax({rows.name})")
        return name, kind, rows, cols

    def update(self, carried, block):
        name, kind, rows, cols = carried
        scores = self.tile(rows, block, self.draw.randint(1, 2))
        if self.count and self.draw.random() < 0.7:
            # This is infinite if the loop is empty.
            factor = f" * (20 / f32({self.count} + 19 * minimum({self.count}, 1)))"
            scores = self.draw.choice(
                [f"{scores}{factor}", f"{scores} * tanh({self.tile(rows, ONE, 0)}{factor})"]
            )
        if self.draw.random() < 0.5:
            scores = (
                f"where({self.mask(rows, block)}, {scores}, {'-inf' if kind == 'softmax' else 0})"
            )
        if kind == "softmax":
            self.emit(
                f"{(weights := self.fresh('w'))}, {name} = {name}_softmax.step({scores}, {name})"
            )
            self.emit(f"{name} += dot(T({weights}), {self.operand(block, cols, 0)})")
        elif kind == "max":
            self.emit(f"{name} = maximum({name}, max({scores}, axis=1))")
        elif kind == "sum":
            self.emit(f"{name} += sum({scores}, axis=1) * 0.1")
        else:
            decay = " * 0.5" * (
                all(axis.is_known for axis in self.ranges[1:]) and self.draw.random() < 0.4
            )
            self.emit(
                f"{name} = {name}{decay} + dot(T({scores}), {self.operand(block, cols, 0)}) * 0.1"
            )

    def look_at(self, carried):
        """Stores a running sum in each block, so that only the last store counts."""
        name, kind, rows, cols = carried
        if self.is_wide and kind == "dot" and self.names % 4 == 0:
            self.emit(f"{self.place(self.outputs, 'f32', rows, cols)} = {name}")

    def make_condition(self, rows, block):
        ways = ["step > 20", "step < 20", *["b == 1"] * len(self.batch[:1])]
        if block.is_known:
            ways += [f"{block.name}.start % 3 != 1"] * 2
        if block.is_known and rows.is_known:
            ways += [f"{self.draw.choice(['any', 'all'])}({self.mask(rows, block)})"] * 4
        return self.draw.choice(ways)

    def run_blocks(self, rows, sums, extent):
        draw, block = self.draw, self.make_range(extent)
        ends = [extent] * 3 + [f"{draw.randint(1, 20)}, {extent}", f"minimum({extent}, 3 * step)"]
        outer = self.count
        if self.widens(0.25):
            self.inputs["lengths"] = "i32", ["B"]
            length = f"lengths[{'b' if self.batch else draw.randint(0, 1)}]"
            self.emit(f"{(count := self.fresh('n'))} = minimum({length}, {extent})")
            self.count, ends = count, [count]
        loop = draw.choice(["{}", "{}", "reversed({})", "split({})"])
        with self.block(
            f"for {block.name} in {loop.format(self.spell_tiles(block, draw.choice(ends)))}:", block
        ):
            if draw.random() < 0.3:
                self.emit(f"{(name := self.fresh('s'))} = {self.tile(rows, block, 1)}")
                self.values.append((name, rows, block))
            for carried in sums:
                has_branch = draw.random() < 0.25
                with (
                    self.block(f"if {self.make_condition(rows, block)}:")
                    if has_branch
                    else contextlib.nullcontext()
                ):
                    self.update(carried, block)
                self.look_at(carried)
            kind = draw.random()
            if kind < 0.15 and len(self.ranges) == 2:
                self.store(self.tile(rows, block, 1), rows, block, adds=True)
            elif kind < 0.25 and len(self.ranges) == 2:
                self.store(self.tile(rows, block, 1), rows, block)
            elif kind < 0.35 and len(self.ranges) == 2:
                self.store(self.dot(block, rows, self.fixed[0], 1), block, self.fixed[0], adds=True)
            elif kind < 0.42 and len(self.ranges) == 2:
                self.store(f"sum({self.tile(rows, block, 1)}, axis=0).T", block, ONE, adds=True)
            elif kind < 0.55 and len(self.ranges) == 2 and block.is_known:
                self.run_blocks(rows, sums[:1], "K")
        self.count = outer

    def add_loop(self, rows):
        draw = self.draw
        if draw.random() < 0.3:
            self.add_value(rows)
        sums = [self.make_sum(rows) for _ in range(draw.choice([1, 1, 1, 2]))]
        repeats = draw.random() < 0.1
        with (
            self.block(f"for {self.fresh('i')} in range(5, 0, -3):")
            if repeats
            else contextlib.nullcontext()
        ):
            self.run_blocks(rows, sums, "N")
        if draw.random() < 0.25:
            self.run_blocks(rows, sums, "K")
        for name, kind, own_rows, cols in sums:
            if kind == "state":
                self.emit(f"{name} = dot({self.operand(rows, own_rows, 0)}, T({name})) * 0.1")
            elif kind == "softmax":
                self.emit(f"{name} = {name}_softmax.normalize({name})")
            self.values.append((name, rows, cols))
            self.store(name, rows, cols)

    @property
    def source(self):
        def spell(tensors):
            return [
                f"{name}: {dtype}{shape}".replace("'", "")
                for name, (dtype, shape) in tensors.items()
            ]

        inputs = ", ".join(
            [*spell(self.inputs), *[f"size_{name}: bool[{name}]" for name in "BCMNK"], "step: i32"]
        )
        header = f"kernel generated[T]({inputs}) -> ({', '.join(spell(self.outputs))}):\n"
        return header + textwrap.indent(self.body, "    ")

    def make_tensor(self, name, dtype, shape):
        shape = [self.sizes.get(extent, extent) for extent in shape]
        if name == "order":
            return torch.randperm(self.sizes["P"]).view(shape).int()
        if name == "offsets":
            return torch.randint(0, self.sizes["M"] + 1, shape).sort().values.int()
        if name == "lengths":
            return (torch.randperm(2) * torch.randint(1, 200, shape)).int()
        if dtype == "bool":
            return torch.rand(shape) < 0.7
        if dtype in ("i32", "i8"):
            low, high, kind = (0, TABLE, torch.int32) if dtype == "i32" else (-128, 128, torch.int8)
            return torch.randint(low, high, shape, dtype=kind)
        return torch.randn(shape).to(self.dtype if dtype == "T" else torch.float)

    def make_arguments(self):
        """The inputs, and outputs of zeros."""
        tensors = {name: self.make_tensor(name, *each) for name, each in self.inputs.items()}
        outputs = {name: self.make_tensor(name, *each) * 0 for name, each in self.outputs.items()}
        tensors |= {f"size_{name}": self.make_tensor("", "bool", [name]) for name in "BMNKC"}
        return tensors | {"step": self.draw.randint(1, 60)}, outputs

    def compute(self, inputs, outputs, dtype):
        """The outputs in float64, with casts to `dtype`, each with the places that were written."""

        def widen(x):
            if not torch.is_tensor(x):
                return x
            if x.is_floating_point():
                return x.double()
            return (x if x.dtype == torch.bool else x.long()).numpy()

        names = {name: widen(x) for name, x in (inputs | outputs).items()}
        with np.errstate(all="ignore"):
            tensors = reference.run(self.body, dtype, self.sizes | names)
        return [(tensors[name].array, torch.tensor(tensors[name].is_written)) for name in outputs]
