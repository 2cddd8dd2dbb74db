"""The JIT: it captures calls, caches their compiled regions, and splits functions round what stays Python."""
