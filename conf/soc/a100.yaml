name: A100
kind: cuda
device_names: [NVIDIA A100-SXM4-80GB]
dtypes: [fp64, fp32, tf32, fp16, bf16, int8]
cores:
  multiprocessors:
    value: 108
    source: &sheet "NVIDIA A100 datasheet, as tabulated at glennklockwood.com/garden/processors/A100"
l2_cache:
  value: 41943040  # 40 MiB
  source: "deviceQuery on an A100, in the documentation of the Paderborn Center for Parallel Computing"
memory: {value: 80000000000, source: *sheet}  # 80 GB, as published
bandwidth: {value: 2.039e+12, source: *sheet}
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
    name: NVLink
    bandwidth:
      value: 300.0e+9
      source: &links "NVIDIA's ai-dynamo/aiconfigurator at 095f58a, systems/a100_sxm.yaml"
    chips: {value: 8, source: *links}
  network:
    name: InfiniBand
    bandwidth: {value: 25.0e+9, source: *links}  # an adapter of 200 Gb/s for each GPU
