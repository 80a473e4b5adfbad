from .codegen import cpu_header

print(cpu_header(), end="")
