name: "950PR_957b"
kind: npu
device_names: [Ascend950PR_957b]
soc_version: 260
dtypes: [fp32, tf32, fp16, bf16, int8, fp8]
cores:
  cube:
    value: 28
    source: &cann "CANN platform file Ascend950PR_957b.ini (hicann/runtime at 681ef76)"
  vector: {value: 56, source: *cann}
clock: {value: 1650.0e+6, source: *cann}
buffers:
  unified: {value: 253952, source: *cann}  # 248 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 117440512, source: *cann}  # 112 MiB
memory: {value: 120259084288, source: *cann}  # 112 GiB
bandwidth:
  value: 1539316278886  # 1.4 TiB/s
  source: &model "Ascend/msmodeling, tensor_cast/device.py, A5 chip C425T with memory M112G_1_4T (matched to this SoC by its bf16 figure)"
peak:
  fp16:
    value: 378.4704e+12
    source: &cube "28 cube cores x 1650 MHz (CANN's Ascend950PR_957b.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 378.4704e+12, source: *cube}
  int8:
    value: 756.9408e+12
    source: "28 cube cores x 1650 MHz (CANN's Ascend950PR_957b.ini) x 16384 operations a cycle (msprof-analyze)"
  fp8:
    value: 756.9408e+12
    source: "28 cube cores x 1650 MHz x a 16x32x16 product a cycle (CANN's Ascend950PR_957b.ini)"
  tf32:
    value: 189.2352e+12
    source: "28 cube cores x 1650 MHz x a 16x8x16 product a cycle (CANN's Ascend950PR_957b.ini), the rate that msmodeling gives HF32"
nominal_peak:
  fp16: {value: 378.0e+12, source: *model}
  int8: {value: 756.0e+12, source: *model}
