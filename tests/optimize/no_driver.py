from triton.backends.compiler import GPUTarget


class NoDriver:
    """Lets Triton compile for Hopper with no GPU."""

    def __getattr__(self, name):
        return lambda *_: GPUTarget("cuda", 90, 32) if name == "get_current_target" else 0
