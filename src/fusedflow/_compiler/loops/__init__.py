"""Native loops: a loop node lowered to statements over scalars, and the analyses and rewrites of those statements."""
