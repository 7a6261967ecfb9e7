"""The wide tree under a `Mesh` or a `Bvh`: how it is built, refitted and searched."""
