"""What rides on the public API: model files, architectures, generation, commands and the server."""
