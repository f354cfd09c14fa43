"""Self-contained HTML pages and text summaries, rendered from result records."""
