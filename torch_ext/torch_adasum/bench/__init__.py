"""The benchmark behind `python -m torch_adasum.bench`. Its modules are not a public interface."""
