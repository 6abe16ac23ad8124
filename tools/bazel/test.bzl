"""GoogleTest programs."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tools/bazel:folder.bzl", "joined_library")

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

def folder_test(name, deps):
    """The package's unit tests, compiled as one."""
    sources = native.glob(["*_test.cc"])
    joined_library(name = name + "_cases", sources = sources, testonly = True, copts = TEST_COPTS, deps = deps + ["//tests/support:checks"], alwayslink = True)
    cc_test(name = name, deps = [name + "_cases"])
