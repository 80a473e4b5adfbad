// Replaces MLX's bfloat overloads of the maths functions with nothing: compute in float.
