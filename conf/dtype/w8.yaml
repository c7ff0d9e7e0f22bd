# For inference: int8 weights with a scale for each row. The rest is bf16.
name: w8
weights: bfloat16
math: bf16
