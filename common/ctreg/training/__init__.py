"""Train a bundle's network with MONAI's engine."""
