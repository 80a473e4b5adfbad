"""Turns the Metal source that MLX generates into text that clang accepts, line for line."""

import re
from typing import NamedTuple

from tests.metal_sim.errors import KernelError
from tests.metal_sim.toolchain import build

_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?\]\])\) \{", re.DOTALL)
_PARAMETER = re.compile(r"\s*(.+) (\w+) \[\[(\w+)")
_INSTANTIATION = re.compile(r"template \[\[host_name.* decltype\((.*?)\) .*;")
_DECLARATOR = r"(\w+)\s*((?:\[[^;\]]*\]\s*)*)"
_THREADGROUP_VARIABLES = re.compile(
    r"\bthreadgroup\s+(?P<type>(?:[\w:]+(?:<[^;]*?>)?\s+)+?)"
    rf"(?P<declarators>{_DECLARATOR}(?:,\s*{_DECLARATOR})*);"
)
_DOUBLE_LITERAL = re.compile(r"(?<![\w.])(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?(?![\w.])")
_POINTER = r"\s*((?:const\s+)?(?:device|constant|threadgroup)\b[\w\s:<>,]*\*)\s*"
_NAMED_CAST = re.compile(rf"\breinterpret_cast\s*<{_POINTER}>")
_C_CAST = re.compile(rf"\({_POINTER}\)(?=\s*[\w(&])")


class Parameter(NamedTuple):
    type: str
    name: str
    attribute: str


def buffer_names(source):
    """The kernel's buffer parameters, in the order of their slots."""
    return [parameter.name for parameter in _parameters(source) if parameter.attribute == "buffer"]


def translate(source):
    """The source with its macros expanded, its threadgroup variables marked, and an entry point."""
    text = _DOUBLE_LITERAL.sub(r"\g<0>f", _preprocess(source))  # Metal has no double.
    signature = _SIGNATURE.search(text)
    if signature is None:
        raise KernelError("does not compile: MLX made an invalid name of the template arguments")
    body = _THREADGROUP_VARIABLES.sub(_declare_threadgroup, text[signature.end() :])
    instantiation = _INSTANTIATION.search(body)
    function = instantiation[1] if instantiation else signature[1]
    arguments = ", ".join(_argument(*item) for item in enumerate(_parameters(source)))
    entry = f'extern "C" void sim_entry() {{ {function}({arguments}); }}\n'
    return text[: signature.end()] + _INSTANTIATION.sub("", body) + entry


def check_pointer_casts(text):
    """Translated text in which casts to pointers check their alignment."""
    text = _NAMED_CAST.sub(r"sim::aligned_cast<\1>", text)
    return _C_CAST.sub(r"(\1)(sim::Aligned<\1>)", text)


def _preprocess(source):
    # The prelude already holds all that the simulator knows of Metal's headers.
    source = re.sub(r"#include <metal_\w+>", "", source)
    macros = ("-undef", "-D__METAL__", "-D__METAL_VERSION__=310")
    source = f'#line 1 "kernel"\n{source}'
    return build("expanded", "-E", "-nostdinc", *macros, "-xc++", "-", source=source).read_text()


def _parameters(source):
    lines = _SIGNATURE.search(source)[2].split(",\n")
    return [Parameter(*_PARAMETER.match(line).groups()) for line in lines]


def _declare_threadgroup(match):
    declarations = "".join(
        f"typedef {match['type']} sim_{name}_t{extents}; SIM_THREADGROUP(sim_{name}_t, {name});"
        for name, extents in re.findall(_DECLARATOR, match["declarators"])
    )
    return declarations.replace("\n", " ") + "\n" * match[0].count("\n")


def _argument(slot, parameter):
    if parameter.attribute != "buffer":
        return f"sim::attribute_{parameter.type}(sim::Attribute::{parameter.attribute})"
    pointer = f"sim::buffer<{parameter.type[:-1]}*>({slot})"
    return f"*{pointer}" if parameter.type.endswith("&") else pointer
