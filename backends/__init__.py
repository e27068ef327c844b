"""The built-in backends and the kernel generator that they share."""
