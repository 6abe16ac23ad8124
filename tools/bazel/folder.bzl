"""Libraries whose files are compiled as one, since most of a compiler's time goes into the headers."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:layers.bzl", "later_layers")

def joined_library(name, sources, srcs = [], **kwargs):
    """A cc_library.

    Args:
      name: the library's.
      sources: the C++ files to join. Their private names must differ.
      srcs: private headers, and files to compile alone.
      **kwargs: for cc_library.
    """
    joined = name + "_joined.cc"
    native.genrule(
        name = name + "_joined",
        srcs = sources,
        outs = [joined],
        cmd = """printf '#include "%s"\\n' $(SRCS) >$@""",
    )
    cc_library(
        name = name,
        srcs = srcs + select({"//tools/bazel:unjoined": sources, "//conditions:default": [joined]}),
        textual_hdrs = select({"//tools/bazel:unjoined": [], "//conditions:default": sources}),
        **kwargs
    )

def folder_library(name, **kwargs):
    """A joined library of the package's files, without its tests, for the layers after it."""
    joined_library(
        name = name,
        sources = native.glob(["*.cc"], exclude = ["*_test.cc"]),
        hdrs = native.glob(["*.h"]),
        visibility = later_layers(),
        **kwargs
    )
