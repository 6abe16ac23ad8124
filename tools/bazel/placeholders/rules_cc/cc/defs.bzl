"""Forwards to the native rules, by getattr so that buildifier does not turn them into loads."""

cc_binary = getattr(native, "cc_binary")
cc_library = getattr(native, "cc_library")
cc_test = getattr(native, "cc_test")
cc_toolchain = getattr(native, "cc_toolchain")
cc_toolchain_suite = getattr(native, "cc_toolchain_suite")
