"""The compiler, which turns a graph into a plan that runs it. `pipeline.py` names its stages in order."""
