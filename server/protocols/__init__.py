"""Translations between the wire and the one internal `Call`."""
