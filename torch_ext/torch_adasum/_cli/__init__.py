"""The commands `python -m torch_adasum` and `--check`, and how their ranks meet."""
