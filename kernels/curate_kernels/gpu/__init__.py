"""Triton kernels. Each module imports triton, so it is imported only once its kernel has been asked for.

Triton launches on the current device, so each launch stands in `torch.cuda.device_of`. Offsets are 64-bit.
"""
