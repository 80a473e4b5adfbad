"""Say what runs on this machine and why, and check every kernel against pure MLX.

The exit status is 1 if a check fails.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

from mlx_commit import active_backend
from mlx_commit.backends import cpu, native
from mlx_commit.backends.choice import BACKENDS, ENVIRONMENT_VARIABLE, FALLBACK, choose
from mlx_commit.backends.rebuilding import remedy
from mlx_commit.benchmark import machine
from mlx_commit.cli import report
from mlx_commit.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def run(args: argparse.Namespace) -> int:
    findings = examine()
    if args.json:
        report.print_json(findings)
    else:
        print(printable("\n".join(_describe(findings))))
    return 0 if findings["ok"] else 1


def examine() -> dict[str, Any]:
    active, threads, errors = None, None, []
    try:
        active = active_backend()
    except (ValueError, RuntimeError) as error:
        errors.append(str(error))
    try:
        threads = cpu.max_threads()
    except ValueError as error:
        errors.append(str(error))

    checks = _self_checks() if threads else {}
    faults = [fault for results in checks.values() for fault in results.values() if fault]
    return {
        **machine.describe(),
        "active_backend": active,
        "other_backends": {
            name: _why_not(name, active) for name in (*BACKENDS, FALLBACK) if name != active
        },
        "native": {**_native(), "threads": threads},
        "self_checks": checks,
        "errors": errors,
        "ok": not (errors or faults),
    }


def _why_not(name: str, active: str | None) -> str:
    if name != FALLBACK and (reason := BACKENDS[name].unavailable()):
        return reason
    if active is None or choose(None)[1]:
        return f"it can run, but {ENVIRONMENT_VARIABLE} asks for another."
    if name == FALLBACK:
        return "pure MLX is needed only for rare argument forms."
    return f"it serves {BACKENDS[name].device.name} streams, and the default device is another."


def _native() -> dict[str, Any]:
    if problem := native.simd().problem:
        mode = "missing"
    else:
        problem = native.primitive().problem
        mode = "eager" if problem else "lazy"
    return {
        "mode": mode,
        "instruction_set": next(iter(cpu.instruction_sets()), None),
        "built_for_mlx": native.built_for(),
        "problem": problem,
        "remedy": remedy() if problem else None,
    }


def _self_checks() -> dict[str, dict[str, str | None]]:
    from mlx_commit.backends.selfcheck import check_backend

    with warnings.catch_warnings():
        # The report says the same.
        warnings.filterwarnings("ignore", ".*lazy CPU primitive", RuntimeWarning)
        return {
            name: check_backend(backend)
            for name, backend in BACKENDS.items()
            if not backend.unavailable()
        }


def _describe(findings: dict[str, Any]) -> Iterator[str]:
    yield machine.summary()
    yield f"\nActive backend: {findings['active_backend'] or 'none'}"
    for name, reason in findings["other_backends"].items():
        yield f"  not {name}: {reason}"

    built = findings["native"]
    if built["mode"] == "missing":
        yield "\nNative CPU kernels: missing, so pure MLX serves CPU streams"
    else:
        threads = f", up to {built['threads']} threads" if built["threads"] else ""
        yield f"\nNative CPU kernels: {built['instruction_set']}{threads}"
        if built["mode"] == "lazy":
            yield f"  They run as lazy primitives, built for MLX {built['built_for_mlx']}."
        else:
            yield f"  They run eagerly. The lazy primitive is not used: {built['problem']}"
    if built["remedy"]:
        yield f"  {built['remedy']}"

    yield "\nSelf-checks against pure MLX:" + ("" if findings["self_checks"] else " none can run")
    for name, results in findings["self_checks"].items():
        faults = {kernel: fault for kernel, fault in results.items() if fault}
        yield f"  {name}: {len(results) - len(faults)} of {len(results)} kernels pass"
        for kernel, fault in faults.items():
            yield f"    FAILED {kernel}: {fault}"
    for error in findings["errors"]:
        yield f"\nError: {error}"
