# For inference: int8 weights, and activations quantised to int8 for each token. The rest is bf16.
name: w8a8
weights: bfloat16
math: int8
