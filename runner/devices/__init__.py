"""Devices: what is here. Importing this package does not import torch."""
