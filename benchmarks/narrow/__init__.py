"""Cases in 8-bit integers and 16-bit floats, each with a float32 twin."""
