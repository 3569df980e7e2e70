"""One loaded model, and the process around it."""
