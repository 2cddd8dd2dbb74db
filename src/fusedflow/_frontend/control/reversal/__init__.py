"""Reverse mode for loops: a forward sweep that logs what will be lost, and a backward sweep that undoes each trip."""
