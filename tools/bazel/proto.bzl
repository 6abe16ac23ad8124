"""C++ from .proto files, with the distribution's protoc.

The files are in the folder ckptd/. Their paths go into protobuf's one registry for the process,
where a plainer path could clash with a file of the program that links libckpt.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("@system//:tools.bzl", "GRPC_PLUGIN", "PROTOC")

def cc_proto(name, imports = []):
    """Makes the library NAME from ckptd/NAME.proto. 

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

def cc_service(name, proto):
    """Makes the library NAME, with gRPC's code for the services of a `cc_proto` that imports `manifest`.

    Args:
      name: the library's.
      proto: the name of that `cc_proto`.
    """
    stem = "ckptd/" + proto
    native.genrule(
        name = name + "_sources",
        srcs = [stem + ".proto", "ckptd/manifest.proto"],
        outs = [stem + ".grpc.pb.h", stem + ".grpc.pb.cc"],
        cmd = "%s -Iproto --plugin=protoc-gen-grpc=%s --grpc_out=$(GENDIR)/proto $(location %s.proto)" % (PROTOC, GRPC_PLUGIN, stem),
    )
    cc_library(
        name = name,
        srcs = [stem + ".grpc.pb.cc"],
        hdrs = [stem + ".grpc.pb.h"],
        copts = ["-w", "-O0"],  # No call runs through it.
        includes = ["."],
        deps = [":" + proto, "@system//:grpc"],
    )
