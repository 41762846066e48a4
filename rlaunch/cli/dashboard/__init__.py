"""The dashboard of `top` and `attach`."""
