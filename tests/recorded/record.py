"""Record a policy module's answers to the calls in ``cases.py``."""

import argparse
import importlib.util
import sys

import mlx.core as mx

from . import cases
from .calls import dumps, interface, path_of


def import_file(path):
    spec = importlib.util.spec_from_file_location("recorded_policy", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def outcome(call, module):
    try:
        return call(module)
    except (TypeError, ValueError) as error:
        return type(error).__name__


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["original", "mk1"])
    parser.add_argument("path", help="the module's source file")
    args = parser.parse_args()

    mx.set_default_device(mx.cpu)
    module = import_file(args.path)
    public = [
        name
        for name, member in vars(module).items()
        if name[0] != "_"
        and (name.isupper() or getattr(member, "__module__", 0) == module.__name__)
    ]
    records = [[call, outcome(call, module)] for call in getattr(cases, args.name)()]
    lines = map(dumps, [interface(module, public), *records])
    path_of(args.name).write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
