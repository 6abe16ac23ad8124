"""GoogleTest programs."""

load("@rules_cc//cc:defs.bzl", "cc_test")

# Optimizing GoogleTest's macros takes far longer than running them.
TEST_COPTS = ["-O0"]

def gtest(name, deps, srcs = None, **kwargs):
    """A test from NAME.cc, unless `srcs` says otherwise."""
    cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        copts = TEST_COPTS,
        deps = deps + ["//tests/support:checks"],
        **kwargs
    )
