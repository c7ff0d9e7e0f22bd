# For inference: 4-bit weights with a scale and a zero point for each group of 128. The rest is bf16.
name: w4
weights: bfloat16
math: bf16
