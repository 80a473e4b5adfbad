"""Rejects what Apple's compiler would, by compiling a kernel as C++ for OpenCL."""

import re

from tests.metal_sim.errors import KernelError
from tests.metal_sim.toolchain import cached, clang, with_prelude

_FLAGS = (
    *("-cl-std=clc++2021", "--target=spir64", "-cl-no-stdinc", "-D__METAL__"),
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"),
    *("-Werror=c++20-extensions", "-Werror=vla", "-Werror=return-type", "-Werror=uninitialized"),
)

# What OpenCL allows and Metal does not, as lines of clang's syntax tree.
_FORBIDDEN = {
    "a lambda, which needs macOS 15": r"LambdaExpr ",
    "goto": r"GotoStmt ",
    "long long": r"\w+Decl .*'.*\blong long\b",
    "a pointer, reference or method with no address space": (
        r"(?:(?:Parm)?Var|Field|Function|CXXMethod|TypeAlias|Typedef)Decl .*__generic"
        r"|(?:CStyle|CXXReinterpret|CXXStatic)CastExpr .*__generic"
        # In a template, clang has not yet marked the pointee as generic.
        r"|(?:Parm)?VarDecl [^'\n]*'(?:(?!__global|__local|__constant|__private)[^'*&<])*[*&]"
    ),
}
_IMPLICIT_DECLARATION = re.compile(r"^([| ]*)[|`]-\w+Decl .* implicit .*\n(?:\1[| ] .*\n)*", re.M)


def lint(text):
    """Raise KernelError unless the translated kernel is valid Metal, as far as clang can tell."""

    def check(stamp):
        arguments = with_prelude("clcpp", _FLAGS)
        _check_tree(clang("-fsyntax-only", "-Xclang", "-ast-dump", *arguments, source=text))
        stamp.touch()

    cached("linted", text, check)


def _check_tree(tree):
    tree = _IMPLICIT_DECLARATION.sub("", tree)
    for construct, pattern in _FORBIDDEN.items():
        if found := re.search(rf"-(?:{pattern}).*", tree):
            raise KernelError(f"uses {construct}: {found[0][1:]}")
