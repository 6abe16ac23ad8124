"""Forwards to the native rule, by getattr so that buildifier does not turn it into a load."""

sh_test = getattr(native, "sh_test")
