"""The CUDA kernels beside torch and torchvision on the same card."""
