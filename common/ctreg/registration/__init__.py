"""The registration pipeline, its preprocessing and stages, and the solver that they share."""
