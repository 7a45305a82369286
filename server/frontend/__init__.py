"""From a `Call` to jobs: admission, intake, planning and dispatch."""
