"""The files of torch_npu's profiler and of msprof, as text or as a database."""
