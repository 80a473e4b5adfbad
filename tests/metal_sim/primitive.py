"""Builds and loads primitive.cpp, which makes simulated launches lazy."""

import functools
import importlib.util
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.metal_sim.toolchain import MLX_ROOT, ROOT, build


@functools.cache
def load_primitive():
    import nanobind

    package = Path(nanobind.__file__).parent
    includes = (
        package / "include",
        package / "ext" / "robin_map" / "include",
        MLX_ROOT / "include",
        sysconfig.get_path("include"),
    )
    flags = (
        *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG"),
        *("-DNB_DOMAIN=mlx", *(f"-isystem{path}" for path in includes)),
    )

    def compile_object(path):
        return build(f"{path.stem}-{nanobind.__version__}.o", *flags, "-c", path)

    with ThreadPoolExecutor() as pool:
        sources = (ROOT / "primitive.cpp", package / "src" / "nb_combined.cpp")
        objects = list(pool.map(compile_object, sources))
    library = build("primitive.so", "-shared", *objects, f"-L{MLX_ROOT / 'lib'}", "-lmlx")
    spec = importlib.util.spec_from_file_location("metal_sim_primitive", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
