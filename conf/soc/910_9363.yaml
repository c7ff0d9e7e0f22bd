# One die of an Atlas A3 package, which torch sees as one device.
name: "910_9363"
kind: npu
device_names: [Ascend910_9363]
soc_version: 256
dtypes: [fp32, tf32, fp16, bf16, int8]
cores:
  cube:
    value: 20
    source: &cann "CANN platform file Ascend910_9363.ini (hicann/runtime at 681ef76)"
  vector: {value: 40, source: *cann}
clock: {value: 1500.0e+6, source: *cann}
buffers:
  unified: {value: 196608, source: *cann}  # 192 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 176160768, source: *cann}  # 168 MiB
memory: {value: 34359738368, source: *cann}  # 32 GiB
bandwidth: null
peak:
  fp16:
    value: 245.76e+12
    source: &cube "20 cube cores x 1500 MHz (CANN's Ascend910_9363.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 245.76e+12, source: *cube}
  int8:
    value: 491.52e+12
    source: "20 cube cores x 1500 MHz (CANN's Ascend910_9363.ini) x 16384 operations a cycle (msprof-analyze)"
  tf32:
    value: 122.88e+12
    source: "20 cube cores x 1500 MHz (CANN's Ascend910_9363.ini) x 4096 operations a cycle (HF32, in msopmodeling 1.0.9)"
  fp32:
    value: 61.44e+12
    source: "20 cube cores x 1500 MHz (CANN's Ascend910_9363.ini) x 2048 operations a cycle (msopmodeling 1.0.9)"
framework_peaks:
  verl: {value: 354.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
links:
  package:
    name: SIO
    bandwidth:
      value: 224.0e+9
      source: &links "Ascend/msmodeling at 84fec85, tensor_cast/device.py, A3_INTERCONNECT and A3_INTERCONNECT_ROCE, for one die"
    latency: {value: 0.2e-6, source: *links}
    chips: {value: 2, source: *links}
  host:
    name: HCCS
    bandwidth: {value: 196.0e+9, source: *links}
    latency: {value: 0.5e-6, source: *links}
    chips: {value: 16, source: *links}
  pod:
    name: HCCS
    bandwidth: {value: 196.0e+9, source: *links}
    latency: {value: 5.5e-6, source: *links}
    chips: {value: 768, source: *links}
  network:
    name: RoCE
    bandwidth: {value: 24.5e+9, source: *links}
    latency: {value: 5.5e-6, source: *links}
