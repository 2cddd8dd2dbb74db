"""Explicit graphs. A graph is a recipe of calls; a session replays the part that a run needs through the tracer."""
