name: H100_NVL
kind: cuda
device_names: [NVIDIA H100 NVL]
dtypes: [fp64, fp32, tf32, fp16, bf16, fp8, int8]
cores:
  multiprocessors:
    value: 132
    source: &sheet "NVIDIA's H100 specifications, NVL column, for one GPU (read in public reprints)"
l2_cache: null
memory: {value: 94000000000, source: *sheet}  # 94 GB, as published
bandwidth: {value: 3.9e+12, source: *sheet}
peak:
  fp64:
    value: 60.0e+12
    source: &dense "NVIDIA's H100 specifications, NVL column, the figures with sparsity halved (read in public reprints)"
  fp32: {value: 60.0e+12, source: *dense}
  tf32: {value: 417.5e+12, source: *dense}
  fp16: {value: 835.5e+12, source: *dense}
  bf16: {value: 835.5e+12, source: *dense}
  fp8: {value: 1670.5e+12, source: *dense}
  int8: {value: 1670.5e+12, source: *dense}
framework_peaks:
  verl: {value: 989.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
links:
  host:
    name: PCIe
    bandwidth:
      value: 64.0e+9
      source: &links "NVIDIA's ai-dynamo/aiconfigurator at 095f58a, systems/h100_pcie.yaml: no NVLink bridge"
    chips: {value: 8, source: *links}
  network:
    name: InfiniBand
    bandwidth: {value: 50.0e+9, source: *links}  # an adapter of 400 Gb/s for each GPU
