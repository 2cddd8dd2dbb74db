"""The report that `explain` gives, as text, HTML and DOT."""
