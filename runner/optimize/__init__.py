"""What makes a model faster: kernels, swaps and compiling."""
