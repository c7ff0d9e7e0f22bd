name: "950PR_9599"
kind: npu
device_names: [Ascend950PR_9599]
soc_version: 260
dtypes: [fp32, tf32, fp16, bf16, int8, fp8]
cores:
  cube:
    value: 36
    source: &cann "CANN platform file Ascend950PR_9599.ini (hicann/runtime at 681ef76)"
  vector: {value: 72, source: *cann}
clock: {value: 1800.0e+6, source: *cann}
buffers:
  unified: {value: 253952, source: *cann}  # 248 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 134217728, source: *cann}  # 128 MiB
memory: {value: 137438953472, source: *cann}  # 128 GiB
bandwidth: null
peak:
  fp16:
    value: 530.8416e+12
    source: &cube "36 cube cores x 1800 MHz (CANN's Ascend950PR_9599.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 530.8416e+12, source: *cube}
  int8:
    value: 1061.6832e+12
    source: "36 cube cores x 1800 MHz (CANN's Ascend950PR_9599.ini) x 16384 operations a cycle (msprof-analyze)"
  fp8:
    value: 1061.6832e+12
    source: "36 cube cores x 1800 MHz x a 16x32x16 product a cycle (CANN's Ascend950PR_9599.ini)"
  tf32:
    value: 265.4208e+12
    source: "36 cube cores x 1800 MHz x a 16x8x16 product a cycle (CANN's Ascend950PR_9599.ini), the rate that msmodeling gives HF32"
