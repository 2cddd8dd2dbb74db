"""Utilities that every layer uses: options, devices, source locations and nested structures."""
