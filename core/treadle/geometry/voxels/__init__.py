"""What a `Volume` is made from, and how kernels find and interpolate its voxels."""
