"""The adapter for the Trainer of Lightning, which users import from `ckptd.lightning`."""
