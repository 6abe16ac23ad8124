"""An open run and its saves: the public classes, and the inner API that adapters build on."""
