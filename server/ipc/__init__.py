"""All that crosses a process."""
