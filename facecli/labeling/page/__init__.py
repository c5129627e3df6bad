"""The labeling page: its HTTP server, and the browser's modules in `static/`."""
