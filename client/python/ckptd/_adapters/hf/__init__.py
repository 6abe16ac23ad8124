"""The adapter for the Trainer of transformers, which users import from `ckptd.hf`."""
