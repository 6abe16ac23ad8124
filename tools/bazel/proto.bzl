"""C++ from .proto files, with the distribution's protoc.

The files are in the folder ckptd/. Their paths go into protobuf's one registry for the process,
where a plainer path could clash with a file of the program that links libckpt.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("@system//:tools.bzl", "PROTOC")

def cc_proto(name, imports = []):
    """Makes the library NAME from ckptd/NAME.proto. Services get no code: both ends are generic.

    Args:
      name: the file's name, less `.proto`.
      imports: the names of the files in this package that it imports.
    """
    stem = "ckptd/" + name
    native.genrule(
        name = name + "_sources",
        srcs = ["ckptd/%s.proto" % one for one in [name] + imports],
        outs = [stem + ".pb.h", stem + ".pb.cc"],
        cmd = "%s -Iproto --cpp_out=$(GENDIR)/proto $(location %s.proto)" % (PROTOC, stem),
    )
    cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-w"],
        includes = ["."],
        deps = [":" + other for other in imports] + ["@system//:protobuf"],
    )
