"""The compiler's stages in order, and the report of what they did."""
