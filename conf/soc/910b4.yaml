name: "910B4"
kind: npu
device_names: [Ascend910B4]
soc_version: 224
dtypes: [fp32, tf32, fp16, bf16, int8]
cores:
  cube:
    value: 20
    source: &cann "CANN platform file Ascend910B4.ini (hicann/runtime at 681ef76)"
  vector: {value: 40, source: *cann}
clock:
  value: 1650.0e+6  # Real chips report this too. CANN's platform file says 1500 MHz.
  source: "Huawei's msopmodeling 1.0.9, 910B4.yaml"
buffers:
  unified: {value: 196608, source: *cann}  # 192 KiB
  l1: {value: 524288, source: *cann}  # 512 KiB
l2_cache: {value: 100663296, source: *cann}  # 96 MiB
memory: {value: 34359738368, source: *cann}  # 32 GiB
bandwidth:
  value: 0.8192e+12
  source: "Half the 910B1's (Huawei's msopmodeling 1.0.9, bandwidth_910B1.csv, GM to L2), as msmodeling gives its 32 GiB part half that of the others"
peak:
  fp16:
    value: 270.336e+12
    source: &cube "20 cube cores x 1650 MHz (msopmodeling's 910B4.yaml) x 8192 operations a cycle (msprof-analyze)"
  bf16: {value: 270.336e+12, source: *cube}
  int8:
    value: 540.672e+12
    source: "20 cube cores x 1650 MHz (msopmodeling's 910B4.yaml) x 16384 operations a cycle (msprof-analyze)"
  tf32:
    value: 135.168e+12
    source: "20 cube cores x 1650 MHz (msopmodeling's 910B4.yaml) x 4096 operations a cycle (HF32, in msopmodeling 1.0.9)"
  fp32:
    value: 67.584e+12
    source: "20 cube cores x 1650 MHz (msopmodeling's 910B4.yaml) x 2048 operations a cycle (msopmodeling 1.0.9)"
nominal_peak:
  fp16:
    value: 280.0e+12
    source: &model "Ascend/msmodeling, tensor_cast/device.py, ATLAS_800_A2_280T_32G_PCIE (its bf16 figure is this SoC's at 1500 MHz)"
  int8: {value: 560.0e+12, source: *model}
  fp32: {value: 75.0e+12, source: *model}
framework_peaks:
  verl: {value: 354.0e+12, source: "verl at 1dda039, verl/utils/flops_counter.py"}
  MindSpeed-LLM: {value: 354.0e+12, source: "MindSpeed-LLM at c77308a, mindspeed_llm/fsdp2/utils/flops/flops_base.py"}
links:
  host:
    name: PCIe
    bandwidth:
      value: 64.0e+9
      source: &links "Ascend/msmodeling at 84fec85, tensor_cast/device.py, A2_INTERCONNECT_PCIE: its only 32 GiB part"
    latency: {value: 0.2e-6, source: *links}
    chips: {value: 8, source: *links}
  network:
    name: RoCE
    bandwidth:
      value: 25.0e+9
      source: &roce "Ascend/msmodeling at 84fec85, tensor_cast/device.py, A2_INTERCONNECT: an Atlas 800 A2 server"
    latency: {value: 1.5e-6, source: *roce}
