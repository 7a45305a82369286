"""Sync and asyncio clients."""
