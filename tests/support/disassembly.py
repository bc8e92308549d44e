"""The main loop of an AMD kernel, read from its machine code."""

import re
import subprocess

from tests.support.compiling import compiled, llvm_tool

PRODUCT = re.compile("v_mfma|v_wmma")


def instructions_of(spec):
    """Each one's name, and the positions of those that can follow it."""
    command = [llvm_tool("llvm-objdump"), "-d", "--symbolize-operands", compiled(spec).path]
    lines, labels = [], {}
    for line in subprocess.check_output(command, text=True).splitlines():
        if label := re.search(r"<(L\d+)>:", line):
            labels[label[1]] = len(lines)
        elif line.startswith("\t"):
            lines.append(line.split())
    successors = [[] if name in ("s_branch", "s_endpgm") else [n + 1] for n, (name, *_) in enumerate(lines[:-1])] + [[]]
    for following, (name, *operands) in zip(successors, lines, strict=True):
        if "branch" in name:
            following.append(labels[operands[0]])
    return [name for name, *_ in lines], successors


def _reachable(start, edges, within):
    found, pending = set(), list(edges[start])
    while pending:
        if (n := pending.pop()) in within and n not in found:
            found.add(n)
            pending += edges[n]
    return found


def main_loop(spec):
    """The names of the instructions of the innermost loop that has all matrix products, rare branches included."""
    names, successors = instructions_of(spec)
    predecessors = [[] for _ in names]
    for n, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(n)
    products = {n for n, name in enumerate(names) if PRODUCT.match(name)}
    loop, within = None, set(range(len(names)))
    while True:
        inner = _reachable(min(products), successors, within) & _reachable(min(products), predecessors, within)
        if not products <= inner:
            return [names[n] for n in sorted(loop)]
        loop = inner
        within = {n for n in loop if set(predecessors[n]) <= loop}  # without its entries, which leaves the inner loops
