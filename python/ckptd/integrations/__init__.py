"""Adapters for other people's trainers. Each package imports its framework, so import only yours."""
