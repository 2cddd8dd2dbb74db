"""Functions from graph to graph. `pipeline.py` puts them in order."""
