"""The stages of a pipeline. Each takes an image pair and a field, and yields improved fields as steps."""
