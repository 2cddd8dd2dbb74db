"""The front end, which turns a user's code into a graph and knows no machine."""
