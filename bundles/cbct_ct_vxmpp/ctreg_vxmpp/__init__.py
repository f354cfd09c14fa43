"""CBCT to CT registration with VoxelMorph++."""
