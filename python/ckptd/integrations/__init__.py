"""Adapters for other people's trainers. Each module imports its framework, so import only the one you use."""
