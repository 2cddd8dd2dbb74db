"""The two IRs, dataflow graphs and statement trees, each with a printer and a verifier."""
