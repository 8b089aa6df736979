"""Topology builders. Each has a model `Settings`, and a `build(settings)` that suits every back end."""
