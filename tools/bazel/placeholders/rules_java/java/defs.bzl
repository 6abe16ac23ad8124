"""Forwards to the native rules, by getattr so that buildifier does not turn them into loads."""

java_import = getattr(native, "java_import")
java_runtime = getattr(native, "java_runtime")
java_toolchain = getattr(native, "java_toolchain")
