"""Build both native modules for macOS arm64 on Linux, and check their symbols: `make check-mac`.

The compiler is the clang in the ziglang package, which brings macOS's C headers and its own libc++.
Nothing is run, CMake's settings for Apple are not used, and libc++'s symbols are taken on trust.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nanobind

CSRC = Path(__file__).resolve().parents[1] / "csrc"
NANOBIND = Path(nanobind.__file__).parent
# The oldest macOS that MLX has wheels for. Optimising would take four times as long.
TARGET = ("-target", "aarch64-macos.14.0", "-O0", "-g0")
CXX_FLAGS = ("-std=c++20", "-fvisibility=hidden", "-fno-sanitize=all", "-DNDEBUG")
MLX_LIBRARY = "@rpath/libmlx.dylib"
# Names in `std`, new and delete, the type information of built-in types, and the C++ ABI's own.
CXX_RUNTIME = re.compile(
    r"__Z(T[ISV])?(NK?)?St|__Z(nw|na|dl|da)|__ZTI[a-z]$|__ZTVN10__cxxabiv1"
    r"|___cxa_|___gxx_personality|___dynamic_cast"
)


class Symbols(NamedTuple):
    exports: set[str]
    libraries: set[str]
    unbound: set[str]  # Found in no library by the linker, and so left for the loader to look up.


def faults(module: str, symbols: Symbols) -> Iterator[str]:
    """What would keep `module` from being imported. Its linker lets any symbol be missing."""
    if f"_PyInit_{module}" not in symbols.exports:
        yield f"{module} does not export PyInit_{module}"
    if module == "_simd" and MLX_LIBRARY in symbols.libraries:
        yield f"{module} must load under any MLX, but links {MLX_LIBRARY}"
    if module == "_primitive" and MLX_LIBRARY not in symbols.libraries:
        yield f"{module} does not link {MLX_LIBRARY}"
    # nanobind gives Apple's linker this list, as lines of "-U symbol".
    from_python = (NANOBIND / "cmake/darwin-ld-cpython.sym").read_text().split()
    for name in sorted(symbols.unbound.difference(from_python)):
        if not CXX_RUNTIME.match(name):
            yield f"{module} needs {name}, which is not in MLX, macOS or Python"


def read_symbols(path: Path) -> Symbols:
    import lief

    lief.logging.disable()  # It remarks on zig's output, which it reads all the same.
    binary = lief.MachO.parse(path).at(0)
    found = {binding.symbol.name for binding in binary.bindings if binding.has_library}
    return Symbols(
        {symbol.name for symbol in binary.exported_symbols},
        {library.name for library in binary.libraries},
        {symbol.name for symbol in binary.imported_symbols} - found,
    )


def python_headers(folder: Path) -> Path:
    """A copy of this Python's. Debian's pyconfig.h only forwards to the real one, on Linux."""
    headers = Path(sysconfig.get_path("include"))
    shutil.copytree(headers, folder, dirs_exist_ok=True)
    real = headers.parent / sysconfig.get_config_var("MULTIARCH") / headers.name / "pyconfig.h"
    if real.exists():
        shutil.copy(real, folder)
    return folder


def build(mlx: Path, folder: Path) -> dict[str, Path]:
    """The sources and definitions follow CMakeLists.txt."""
    headers = [python_headers(folder / "python"), mlx / "include"]
    headers += [NANOBIND / "include", NANOBIND / "ext/robin_map/include"]
    includes = [f"-isystem{path}" for path in headers]
    bindings = NANOBIND / "src/nb_combined.cpp"
    runtime = [CSRC / "runtime.cpp", CSRC / "thread_pool.cpp"]
    kernels = [CSRC / "instruction_sets.cpp", *sorted(CSRC.glob("simd/*.cpp"))]
    modules = {
        "_simd": [bindings, CSRC / "simd_module.cpp", *runtime, *kernels],
        "_primitive": [bindings, CSRC / "primitive_module.cpp", *runtime],
    }
    objects = {
        source: folder / f"{source.parent.name}-{source.stem}.o"
        for sources in modules.values()
        for source in sources
    }

    def compile_one(source: Path) -> None:
        flags = [*CXX_FLAGS, *includes, "-DMLX_COMMIT_ISA=baseline"]
        clang("c++", [*flags, "-c", source, "-o", objects[source]])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, objects))
    for module, sources in modules.items():
        inputs = [objects[source] for source in sources]
        inputs += [mlx / "lib/libmlx.dylib"] if module == "_primitive" else []
        # Linked as C, or zig would spend minutes building a libc++, which every Mac has.
        flags = ["-shared", "-undefined", "dynamic_lookup"]
        clang("cc", [*flags, *inputs, "-o", folder / f"{module}.so"])
    return {module: folder / f"{module}.so" for module in modules}


def clang(driver: str, arguments: Sequence[str | Path]) -> None:
    command = [sys.executable, "-m", "ziglang", driver, *TARGET, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr}clang could not build {arguments[-1]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mlx", type=Path, help="the mlx folder of the macOS mlx-metal wheel")
    parser.add_argument("folder", type=Path, help="where to build")
    args = parser.parse_args()
    if not (args.mlx / "lib/libmlx.dylib").is_file():
        parser.error(f"{args.mlx} has no lib/libmlx.dylib; `make check-mac` fetches it")
    os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.environ["ZIG_LOCAL_CACHE_DIR"] = str(
        args.folder.resolve() / "cache"
    )
    modules = build(args.mlx, args.folder)
    found = [fault for name, path in modules.items() for fault in faults(name, read_symbols(path))]
    print(
        "\n".join(found) or f"{' and '.join(modules)} link for macOS arm64, with no symbol missing."
    )
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
