name: H100_SXM
kind: cuda
device_names: [NVIDIA H100 80GB HBM3]
dtypes: [fp64, fp32, tf32, fp16, bf16, fp8, int8]
cores:
  multiprocessors:
    value: 132
    source: &sheet "NVIDIA's H100 specifications, as tabulated at archive-lib.hpctech.co.jp/gpuproduct/nvidia-h100.html"
buffers:
  shared: {value: 233472, source: *sheet}  # 228 KiB
l2_cache: {value: 52428800, source: *sheet}  # 50 MiB
memory: {value: 80000000000, source: *sheet}  # 80 GB, as published
reported_memory: {value: 85018279936, source: "The device properties in a trace of AMD-AGI/TraceLens at 171dd74"}
bandwidth: {value: 3.35e+12, source: *sheet}
peak:
  fp64:
    value: 66.9e+12
    source: &dense "NVIDIA's dense H100 SXM5 figures, as tabulated at glennklockwood.com/garden/processors/h100"
  fp32: {value: 66.9e+12, source: *dense}
  tf32: {value: 494.7e+12, source: *dense}
  fp16: {value: 989.4e+12, source: *dense}
  bf16: {value: 989.4e+12, source: *dense}
  fp8: {value: 1978.9e+12, source: *dense}
  int8: {value: 1978.9e+12, source: *dense}
framework_peaks:
  verl: {value: 989.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
links:
  host:
    name: NVLink
    bandwidth:
      value: 450.0e+9
      source: &links "NVIDIA's ai-dynamo/aiconfigurator at 095f58a, systems/h100_sxm.yaml"
    chips: {value: 8, source: *links}
  network:
    name: InfiniBand
    bandwidth: {value: 50.0e+9, source: *links}  # an adapter of 400 Gb/s for each GPU
