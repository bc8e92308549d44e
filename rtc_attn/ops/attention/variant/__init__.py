"""Variants: the score modifications and masks that users write, as Python functions or as C++."""
