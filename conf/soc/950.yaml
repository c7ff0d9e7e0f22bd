# Any 950 without a file of its own. The parts have from 4 to 36 cube cores, so the family has no peak.
name: "950"
kind: npu
soc_version: 260
dtypes: [fp32, tf32, fp16, bf16, int8, fp8]
buffers:
  unified:
    value: 253952  # 248 KiB
    source: &cann "CANN platform files Ascend950*.ini (hicann/runtime at 681ef76)"
  l1: {value: 524288, source: *cann}  # 512 KiB
