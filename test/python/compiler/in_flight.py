"""Finds machine code that writes a register while a dot still reads it.

ptxas should never make such code, but it can. The emulator runs what comes before ptxas, and on
a GPU the fault shows only now and then.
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
    if re.search(r"\.128|^LDSM.*\.4$", opcode):
        return span(first[1], 4)
    return span(first[1], 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", opcode) else 1)


def find_overwrites(code):
    """Follows every path, with the registers of each group of dots that has not been awaited."""
    lines = code.splitlines()
    labels = {line.strip()[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    pending = [(i, (frozenset(),)) for i, line in enumerate(lines) if "GMMA." in line]
    seen, found = set(), set()
    while pending:
        i, groups = state = pending.pop()
        if state in seen or i == len(lines):
            continue
        seen.add(state)
        parts = INSTRUCTION.match(lines[i])
        guard, opcode, operands = parts.groups() if parts else (None, "", "")
        if "GMMA." in opcode:
            sums, left = re.match(r"R(\d+), (?:R(\d+))?", operands).groups()
            used = span(sums, int(opcode.split("x")[1]) // 2) | span(left or 0, 4 if left else 0)
            groups = (*groups[:-1], groups[-1] | used, *[frozenset()] * ("gsb0" in operands))
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(group & written(opcode, operands) for group in groups):
            found.add(i)
        if not any(groups):
            continue
        if target := re.search(r"`\((\.L_\w+)\)", operands) if opcode.startswith("BRA") else None:
            pending.append((labels[target[1]], groups))
        if guard or not re.fullmatch("BRA|EXIT|BPT.TRAP|RET.*", opcode) or "," in operands:
            pending.append((i + 1, groups))
    return [lines[i].strip() for i in sorted(found)]
