"""The parts of a GPU back end that need no driver: fusion, buffers, step inputs and pages."""
