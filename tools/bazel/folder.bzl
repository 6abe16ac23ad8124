"""A library of the C++ files in a folder."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def folder_library(name, folder = "", **kwargs):
    """Leaves out the tests.

    Most of a compiler's time goes into the headers, so with --define=joined=1 it reads the files as one.

    Args:
      name: the library's.
      folder: within the package, with its slash.
      **kwargs: for cc_library.
    """
    sources = native.glob([folder + "*.cc"], exclude = ["*_test.cc"])
    joined = name + "_joined.cc"
    native.genrule(
        name = name + "_joined",
        srcs = sources,
        outs = [joined],
        cmd = """printf '#include "%s"\\n' $(SRCS) >$@""",
    )
    cc_library(
        name = name,
        srcs = select({
            "//tools/bazel:joined": [joined],
            "//conditions:default": sources,
        }),
        hdrs = native.glob([folder + "*.h"]),
        textual_hdrs = select({
            "//tools/bazel:joined": sources,
            "//conditions:default": [],
        }),
        **kwargs
    )
