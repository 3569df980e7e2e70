"""The back ends that run a graph, and the placing of its layers on their devices."""
