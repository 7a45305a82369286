"""From jobs to boxes."""
