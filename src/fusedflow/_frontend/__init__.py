"""The front end, which turns a user's code into a graph. It is independent of the target machine."""
