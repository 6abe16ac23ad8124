"""The adapter for torch.distributed.checkpoint, which users import as `ckptd.dcp`."""
