"""From the evidence to the report."""
