"""Scoring detections, and checking an import against its source."""
