"""`python -m ckptd import` and `export`: checkpoints from and to the files of PyTorch."""
