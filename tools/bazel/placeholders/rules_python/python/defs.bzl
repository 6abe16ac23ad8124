"""Forwards to the native rules, by getattr so that buildifier does not turn them into loads."""

py_binary = getattr(native, "py_binary")
py_library = getattr(native, "py_library")
py_test = getattr(native, "py_test")
