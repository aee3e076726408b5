"""Arrays in, arrays out. Kernels hold the batch in the last axis, which vectorises best."""
