"""The HTTP service of `serve-faces`. docs/service.md is its manual."""
