"""This folder is put on PYTHONPATH, so it holds nothing but `sitecustomize`."""
