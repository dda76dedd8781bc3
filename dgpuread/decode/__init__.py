"""Pages in device memory to columns: codecs, levels, values and nesting. No I/O."""
