"""The evaluation of a treatment course: dose sums, alerts, and the status of each fraction."""
