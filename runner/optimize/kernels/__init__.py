"""Kernels for Llama-style models. Importing any module below this package imports Triton."""
