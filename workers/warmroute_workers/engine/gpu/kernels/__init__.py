"""The Triton kernels, each beside the function that launches it. Only the GPU builds of torch bring Triton."""
