"""TensorFlow-style graphs. A graph records calls, and a session traces the ones that a run needs."""
