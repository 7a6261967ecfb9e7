"""Objects that kernels reach through IDs, each with its queries.

The modules here define the public names, and pickles refer to them. The machinery is in three packages:

    Mesh, Bvh   mesh, mesh_access, mesh_queries, bvh, overlap_queries, contacts   on trees/
    HashGrid    hash_grid, grid_queries, grid_sort
    Volume      volume, volume_recipe, volume_queries                             on voxels/ and nanovdb/
"""
