"""Network components that both bundles use."""
