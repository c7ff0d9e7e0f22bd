name: "910B2C"
kind: npu
device_names: [Ascend910B2C]
soc_version: 222
dtypes: [fp32, tf32, fp16, bf16, int8]
cores:
  cube:
    value: 24
    source: &cann "CANN platform file Ascend910B2C.ini (hicann/runtime at 681ef76)"
  vector: {value: 48, source: *cann}
clock: {value: 1800.0e+6, source: *cann}
buffers:
  unified: {value: 196608, source: *cann}  # 192 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 201326592, source: *cann}  # 192 MiB
memory: null
bandwidth: null
peak:
  fp16:
    value: 353.8944e+12
    source: &cube "24 cube cores x 1800 MHz (CANN's Ascend910B2C.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 353.8944e+12, source: *cube}
  int8:
    value: 707.7888e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2C.ini) x 16384 operations a cycle (msprof-analyze)"
  tf32:
    value: 176.9472e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2C.ini) x 4096 operations a cycle (HF32, in msopmodeling 1.0.9)"
  fp32:
    value: 88.4736e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2C.ini) x 2048 operations a cycle (msopmodeling 1.0.9)"
framework_peaks:
  verl: {value: 354.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
  MindSpeed-LLM: {value: 354.0e+12, source: "MindSpeed-LLM at c77308a, mindspeed_llm/fsdp2/utils/flops/flops_base.py"}
