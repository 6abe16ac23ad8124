"""What the adapters for trainers share: a trainer decides when to save and what to keep."""
