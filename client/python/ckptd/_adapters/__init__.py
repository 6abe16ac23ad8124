"""One adapter for each framework. No adapter imports another."""
