"""What every layer uses: options, devices, source locations and nested structures."""
