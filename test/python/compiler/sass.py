"""Finds wrong machine code that ptxas has been seen to make from right PTX.

The emulator runs what comes before ptxas, and on a GPU such a fault may show only now and then.
"""

import re

INSTRUCTION = re.compile(r"\s*(?:/\*\w+\*/\s*)?(@!?\w+ )?([A-Z][\w.]*) *(.*?) *;")
WRITES_NO_REGISTER = ("BAR", "BRA", "BRX", "NANOSLEEP", "R2P", "R2UR", "RET", "WARPSYNC")


def span(first, count):
    return frozenset(range(int(first), int(first) + count))


def written(opcode, operands):
    first = re.match(r"(?:U?P\w+, )?R(\d+)", operands)
    if not first or opcode.startswith(WRITES_NO_REGISTER) or re.search("SETP|FCHK", opcode):
        return frozenset()
    if "GMMA." in opcode:
        return span(first[1], int(opcode.split("x")[1]) // 2)
    if re.search(r"\.128|^LDSM.*\.4$", opcode):
        return span(first[1], 4)
    return span(first[1], 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", opcode) else 1)


def parse(code):
    """Gives the lines, and each one's opcode, operands and the lines that may run next."""
    lines = [line.strip() for line in code.splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    instructions = []
    for i, line in enumerate(lines):
        parts = INSTRUCTION.match(line)
        guard, opcode, operands = parts.groups() if parts else (None, "", "")
        target = re.search(r"`\((\.L_\w+)\)", operands) if opcode.startswith("BRA") else None
        ends = not guard and re.fullmatch("BRA|EXIT|BPT.TRAP|RET.*", opcode) and "," not in operands
        following = [] if ends or i + 1 == len(lines) else [i + 1]
        instructions.append((opcode, operands, following + ([labels[target[1]]] if target else [])))
    return lines, instructions


def find_undefined(code):
    """Finds reads of a register that nothing writes on some path from the kernel's start."""
    lines, instructions = parse(code)
    pending = [(i, span(0, 256)) for i, line in enumerate(lines) if line.startswith(".text.")]
    seen, found = {}, set()
    while pending:
        i, unwritten = pending.pop()
        if not (unwritten := unwritten - seen.get(i, frozenset())):
            continue
        seen[i] = seen.get(i, frozenset()) | unwritten
        opcode, operands, following = instructions[i]
        results = written(opcode, operands)
        sources = {int(x) for x in re.findall(r"\bR(\d+)", operands)[bool(results) :]}
        # ptxas keeps predicates as bits of a register, and copies halves that nothing uses.
        is_harmless = opcode == "R2UR" or re.match(r"(R\d+), \1, 0x\w+, RZ, 0x(c0|fc)", operands)
        if not is_harmless and unwritten & sources:
            found.add(i)
        if not opcode.startswith("CALL"):
            pending += [(j, unwritten - results) for j in following]
    return [lines[i] for i in sorted(found)]


def find_overwrites(code):
    """Finds writes to a register that a dot in flight uses. Follows every path, with the registers
    of each group of dots that has not been awaited."""
    lines, instructions = parse(code)
    pending = [(i, (frozenset(),)) for i, line in enumerate(lines) if "GMMA." in line]
    seen, found = set(), set()
    while pending:
        i, groups = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        opcode, operands, following = instructions[i]
        if "GMMA." in opcode:
            left = re.match(r"R\d+, R(\d+)", operands)
            used = written(opcode, operands) | (span(left[1], 4) if left else frozenset())
            groups = (*groups[:-1], groups[-1] | used, *[frozenset()] * ("gsb0" in operands))
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(group & written(opcode, operands) for group in groups):
            found.add(i)
        if any(groups):
            pending += [(j, groups) for j in following]
    return [lines[i] for i in sorted(found)]
