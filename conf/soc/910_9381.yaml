# One die of an Atlas A3 package, which torch sees as one device.
name: "910_9381"
kind: npu
device_names: [Ascend910_9381]
soc_version: 252
dtypes: [fp32, tf32, fp16, bf16, int8]
cores:
  cube:
    value: 24
    source: &cann "CANN platform file Ascend910_9381.ini (hicann/runtime at 681ef76)"
  vector: {value: 48, source: *cann}
clock: {value: 1800.0e+6, source: *cann}
buffers:
  unified: {value: 196608, source: *cann}  # 192 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 201326592, source: *cann}  # 192 MiB
memory: {value: 68719476736, source: *cann}  # 64 GiB
bandwidth:
  value: 1.6384e+12
  source: "The 910B1's (Huawei's msopmodeling 1.0.9, bandwidth_910B1.csv, GM to L2), as msmodeling gives every 64 GiB A2 and A3 part one figure"
peak:
  fp16:
    value: 353.8944e+12
    source: &cube "24 cube cores x 1800 MHz (CANN's Ascend910_9381.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 353.8944e+12, source: *cube}
  int8:
    value: 707.7888e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910_9381.ini) x 16384 operations a cycle (msprof-analyze)"
  tf32:
    value: 176.9472e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910_9381.ini) x 4096 operations a cycle (HF32, in msopmodeling 1.0.9)"
  fp32:
    value: 88.4736e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910_9381.ini) x 2048 operations a cycle (msopmodeling 1.0.9)"
nominal_peak:
  fp16:
    value: 376.0e+12
    source: &model "Ascend/msmodeling, tensor_cast/device.py, ATLAS_800_A3_752T_128G_DIE (matched to this SoC by its bf16 figure)"
  int8: {value: 752.0e+12, source: *model}
  fp32: {value: 99.5e+12, source: *model}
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
