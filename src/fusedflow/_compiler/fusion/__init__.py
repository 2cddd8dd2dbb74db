"""Turns a graph into kernels: cuts, loop nests, groups, and the statement tree that back ends emit."""
