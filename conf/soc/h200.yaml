name: H200
kind: cuda
device_names: [NVIDIA H200]
dtypes: [fp64, fp32, tf32, fp16, bf16, fp8, int8]
cores:
  multiprocessors:
    value: 132
    source: &sheet "The H100 SXM's die: NVIDIA's H100 specifications, as tabulated at archive-lib.hpctech.co.jp/gpuproduct/nvidia-h100.html"
buffers:
  shared: {value: 233472, source: *sheet}  # 228 KiB
l2_cache: {value: 52428800, source: *sheet}  # 50 MiB
memory:
  value: 141000000000  # 141 GB, as published
  source: &memory "NVIDIA's H200 SXM figures, as tabulated in stas00/ml-engineering, compute/accelerator"
reported_memory: {value: 150109880320, source: "torch.cuda.get_device_properties on an H200"}
bandwidth: {value: 4.8e+12, source: *memory}
peak:
  fp64:
    value: 66.9e+12
    source: &dense "The same as the H100 SXM5 (stas00/ml-engineering): NVIDIA's dense figures, as tabulated at glennklockwood.com/garden/processors/h100"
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
      source: &links "NVIDIA's ai-dynamo/aiconfigurator at 095f58a, systems/h200_sxm.yaml"
    chips: {value: 8, source: *links}
  network:
    name: InfiniBand
    bandwidth: {value: 50.0e+9, source: *links}  # an adapter of 400 Gb/s for each GPU
