"""Nested states: flattening one for a save, and planning its restore from what is stored."""
