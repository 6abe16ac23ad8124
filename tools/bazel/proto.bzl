"""C++ from .proto files, with the distribution's protoc.

The files are in the folder ckptd/. Their paths go into protobuf's one registry for the process,
where a plainer path could clash with a file of the program that links libckpt.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("@system//:tools.bzl", "GRPC_PLUGIN", "PROTOC")

def _generate(name, stem, flags, imports, deps):
    source = stem.split(".")[0] + ".proto"
    native.genrule(
        name = name + "_sources",
        srcs = [source] + imports,
        outs = [stem + ".h", stem + ".cc"],
        cmd = "%s -Iproto %s $(location %s)" % (PROTOC, flags, source),
    )
    cc_library(
        name = name,
        srcs = [stem + ".cc"],
        hdrs = [stem + ".h"],
        copts = ["-w"],
        includes = ["."],
        deps = deps,
    )

def cc_proto(name, imports = [], grpc = False):
    """Makes the library NAME from ckptd/NAME.proto, and NAME_grpc if it has a service.

    Args:
      name: the file's name, less `.proto`.
      imports: the names of the files in this package that it imports.
      grpc: whether to generate the service too.
    """
    files = ["ckptd/%s.proto" % other for other in imports]
    deps = [":" + other for other in imports] + ["@system//:protobuf"]
    _generate(name, "ckptd/%s.pb" % name, "--cpp_out=$(GENDIR)/proto", files, deps)
    if grpc:
        flags = "--plugin=protoc-gen-grpc=%s --grpc_out=$(GENDIR)/proto" % GRPC_PLUGIN
        _generate(name + "_grpc", "ckptd/%s.grpc.pb" % name, flags, files, [":" + name, "@system//:grpc"])
