"""One adapter for each framework. No adapter imports another.

An adapter translates a framework's hooks into calls of `_run.client.RunClient`, for a training
loop of the classes in `_training`, and for a trainer of those in `_trainers`. What two adapters
need belongs in those. Users import an adapter through a short module at the top of the package,
such as `ckptd.torch`, which `__init__` loads only on first use.
"""
