"""Model zoo archives, and the generated parts of the configs."""
