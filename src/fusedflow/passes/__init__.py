"""Functions from graph to graph. `compiler.pipeline` puts them in order."""
