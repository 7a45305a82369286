"""A front end and its workers as threads of the caller, for `Detector` and Ray Serve."""
