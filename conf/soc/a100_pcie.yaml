name: A100_PCIe
kind: cuda
device_names: [NVIDIA A100 80GB PCIe]
dtypes: [fp64, fp32, tf32, fp16, bf16, int8]
cores:
  multiprocessors:
    value: 108
    source: "NVIDIA A100 datasheet, as tabulated at glennklockwood.com/garden/processors/A100"
l2_cache:
  value: 41943040  # 40 MiB
  source: "deviceQuery on an A100, in the documentation of the Paderborn Center for Parallel Computing"
memory:
  value: 80000000000  # 80 GB, as published
  source: &memory "NVIDIA A100 datasheet, 80 GB PCIe column (read in public reprints)"
bandwidth: {value: 1.935e+12, source: *memory}
peak:
  fp64:
    value: 19.5e+12
    source: &dense "NVIDIA A100 datasheet, dense, as tabulated at glennklockwood.com/garden/processors/A100"
  fp32: {value: 19.5e+12, source: *dense}
  tf32: {value: 156.0e+12, source: *dense}
  fp16: {value: 312.0e+12, source: *dense}
  bf16: {value: 312.0e+12, source: *dense}
  int8: {value: 624.0e+12, source: *dense}
framework_peaks:
  verl: {value: 312.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
links:
  host:
    name: PCIe
    bandwidth:
      value: 32.0e+9
      source: &links "NVIDIA's ai-dynamo/aiconfigurator at 095f58a, systems/a100_pcie.yaml: no NVLink bridge"
    chips: {value: 8, source: *links}
  network:
    name: InfiniBand
    bandwidth: {value: 25.0e+9, source: *links}  # an adapter of 200 Gb/s for each GPU
