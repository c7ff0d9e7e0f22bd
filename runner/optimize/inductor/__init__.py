"""The options of Inductor, Dynamo and torch_npu: who asked for what, applied through an undo log and read back."""
