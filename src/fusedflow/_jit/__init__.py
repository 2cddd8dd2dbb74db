"""`ff.function`: where the front wing meets the compiler."""
