# bf16 compute, with fp32 master weights and optimizer state.
name: mixed_bf16
weights: bfloat16
math: bf16
master_weights: true
