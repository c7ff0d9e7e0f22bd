name: "910B2"
kind: npu
device_names: [Ascend910B2]
soc_version: 221
dtypes: [fp32, tf32, fp16, bf16, int8]
cores:
  cube:
    value: 24
    source: &cann "CANN platform file Ascend910B2.ini (hicann/runtime at 681ef76)"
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
    source: &cube "24 cube cores x 1800 MHz (CANN's Ascend910B2.ini) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 353.8944e+12, source: *cube}
  int8:
    value: 707.7888e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2.ini) x 16384 operations a cycle (msprof-analyze)"
  tf32:
    value: 176.9472e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2.ini) x 4096 operations a cycle (HF32, in msopmodeling 1.0.9)"
  fp32:
    value: 88.4736e+12
    source: "24 cube cores x 1800 MHz (CANN's Ascend910B2.ini) x 2048 operations a cycle (msopmodeling 1.0.9)"
nominal_peak:
  fp16:
    value: 376.0e+12
    source: &model "Ascend/msmodeling, tensor_cast/device.py, ATLAS_800_A2_376T_64G (matched to this SoC by its bf16 figure)"
  int8: {value: 752.0e+12, source: *model}
  fp32: {value: 99.5e+12, source: *model}
framework_peaks:
  verl: {value: 354.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
  MindSpeed-LLM: {value: 354.0e+12, source: "MindSpeed-LLM at c77308a, mindspeed_llm/fsdp2/utils/flops/flops_base.py"}
links:
  host:
    name: HCCS
    topology: mesh
    bandwidth:
      value: 196.0e+9  # 28 GB/s to each of the other seven
      source: &links "Ascend/msmodeling at 84fec85, tensor_cast/device.py, A2_INTERCONNECT: an Atlas 800 A2 server"
    latency: {value: 0.5e-6, source: *links}
    chips: {value: 8, source: *links}
  network:
    name: RoCE
    bandwidth: {value: 25.0e+9, source: *links}
    latency: {value: 1.5e-6, source: *links}
