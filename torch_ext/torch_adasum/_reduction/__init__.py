"""The way from layers to the backend, which the hook and the optimizer share."""
