"""Which paths of a kernel its launches walk, by clang's source-based coverage."""

import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.metal_sim.modes import Mode
from tests.metal_sim.simulator import Simulator
from tests.metal_sim.toolchain import llvm_tool
from tests.metal_sim.worker import Worker

# With relocation and `%c`, the counters live in a mapped file, so the worker need not write them.
_COUNTING = Mode(
    "counting",
    ("-O0", "-fprofile-instr-generate", "-fcoverage-mapping", "-mllvm=-runtime-counter-relocation"),
    poison=0xA5,
    link_flags=(),  # The counters need the C library.
)
_LOOP = re.compile(r"^( *)((?:for|while) \([^{]*\{)$", re.MULTILINE)
_LOOP_PRAGMA = re.compile(r"^#pragma clang loop.*", re.MULTILINE)
_LINE_MARKER = re.compile(r'# (\d+) "')
_TURNS = "if (int sim_turns = 0; true) "
_SECOND_TURN = "sim_turns++"


class Step(NamedTuple):
    """A way through one place of the source.

    Attributes:
        line: Counts from the top of the generated source.
        outcome: A block "runs", a condition is "true" or "false", and a loop "repeats".
    """

    line: int
    column: int
    code: str
    outcome: str


class CountingSimulator(Simulator):
    """A simulator that counts what runs, in place of checking it. Use it in a `with` block."""

    def __init__(self):
        super().__init__(("fast",))
        self._folder = tempfile.TemporaryDirectory()
        self._worker = Worker(_COUNTING, self._folder.name)
        self._builds = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._worker.stop()
        self._folder.cleanup()

    def run(self, program, mode, grid, threadgroup, buffers):
        if program.source not in self._builds:
            text = _with_turn_counters(program.text)
            flag = f"-fprofile-instr-generate={program.name}%c.profraw"
            self._builds[program.source] = program.name, text, _COUNTING.build_kernel(text, flag)
        return self._worker.run(self._builds[program.source][-1], grid, threadgroup, buffers)

    def counts(self, source):
        """How often threads have taken each `Step` of one of `sources`."""
        name, text, library = self._builds[source]
        raw, merged = (Path(self._folder.name, name + end) for end in (".profraw", ".profdata"))
        subprocess.run([llvm_tool("llvm-profdata"), "merge", raw, "-o", merged], check=True)
        export = [llvm_tool("llvm-cov"), "export", library, "-instr-profile", merged]
        return _steps(json.loads(subprocess.check_output(export))["data"][0]["functions"], text)


def _with_turn_counters(text):
    """Makes a branch of each loop's second turn, which branch coverage alone does not ask for."""
    return _LOOP.sub(rf"\1{_TURNS}\2 if ({_SECOND_TURN}) ;", _LOOP_PRAGMA.sub("", text))


def _steps(functions, text):
    lines = text.splitlines()
    source_lines, number = [], 0
    for line in lines:
        source_lines.append(number)
        number = int(marker[1]) if (marker := _LINE_MARKER.match(line)) else number + 1

    def step(region, outcome):
        line, column, last_line, end = region[:4]
        code = lines[line - 1]
        if outcome in ("true", "false"):
            code = code[column - 1 : end - 1 if last_line == line else None]
        code = code.replace(_TURNS, "").partition(f" if ({_SECOND_TURN})")[0]
        return Step(source_lines[line - 1], column, code.strip(), outcome)

    def starts_with(region, code):
        return lines[region[0] - 1].startswith(code, region[1] - 1)

    counts = Counter()
    for function in functions:
        if not function["filenames"][0].endswith("<stdin>"):
            continue
        for region in function["regions"]:
            if starts_with(region, "{"):
                counts[step(region, "runs")] += region[4]
        for branch in function["branches"]:
            if starts_with(branch, _SECOND_TURN):
                counts[step(branch, "repeats")] += branch[4]
            # With neither count, it is a constant, or lies behind a step that is not taken.
            elif branch[4] or branch[5]:
                counts[step(branch, "true")] += branch[4]
                counts[step(branch, "false")] += branch[5]
    return counts
