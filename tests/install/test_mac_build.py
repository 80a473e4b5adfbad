"""What `make check-mac` makes of a module's symbols."""

import pytest

from tools.check_mac_build import MLX_LIBRARY, Symbols, faults

FROM_ELSEWHERE = {"_PyErr_Clear", "__ZNSt3__15mutex4lockEv", "__ZTISt9exception", "___cxa_throw"}
PRIMITIVE = Symbols({"_PyInit__primitive"}, {MLX_LIBRARY}, FROM_ELSEWHERE)


def test_python_and_libcxx_are_left_to_the_loader():
    assert not list(faults("_primitive", PRIMITIVE))


@pytest.mark.parametrize(
    "name",
    [
        "__ZN3mlx4core4evalENSt3__16vectorINS0_5arrayENS1_9allocatorIS3_EEEE",
        "__ZTIN3mlx4core9PrimitiveE",
        "_sched_getaffinity",
        "_PyNot_AFunction",
    ],
)
def test_any_other_unbound_symbol_is_a_fault(name):
    (fault,) = faults("_primitive", PRIMITIVE._replace(unbound={name, *FROM_ELSEWHERE}))
    assert name in fault


def test_each_module_has_its_entry_point_and_only_the_primitive_links_mlx():
    entry, library = faults("_simd", PRIMITIVE)
    assert "PyInit__simd" in entry and "any MLX" in library
    (fault,) = faults("_primitive", PRIMITIVE._replace(libraries=set()))
    assert "does not link" in fault
