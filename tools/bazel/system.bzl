"""Makes the distribution's libraries, and the CUDA Toolkit if there is one, into `@system`."""

# Target name: the pkg-config modules behind it.
_LIBRARIES = {
    "absl": [
        "absl_cleanup",
        "absl_flat_hash_map",
        "absl_flat_hash_set",
        "absl_statusor",
        "absl_str_format",
        "absl_strings",
        "absl_synchronization",
        "absl_time",
    ],
    "cli11": ["CLI11"],
    "grpc": ["grpc++"],
    "gtest": ["gmock"],
    "gtest_main": ["gmock_main"],
    "json": ["nlohmann_json"],
    "openssl": ["openssl"],
    "prometheus": ["prometheus-cpp-pull"],
    "protobuf": ["protobuf"],
    "rdma": ["libibverbs"],
    "spdlog": ["spdlog"],
    "uring": ["liburing"],
    "xxhash": ["libxxhash"],
}

# Headers that the toolkit may lack, by the variable that says where each is.
_HEADERS = {
    "CKPT_CUFILE_HEADER": "cufile/cufile.h",
    "CKPT_NEWER_CUDA_HEADER": "newer_cuda/newer_cuda.h",
}

_CUDA_TARGETS = """
cc_library(name = "cuda_headers", includes = ["cuda/include", "cufile"],
           hdrs = glob(["cuda/include/*.h", "cuda/include/crt/*.h", "cufile/*.h"]))
cc_library(name = "newer_cuda_header", hdrs = glob(["newer_cuda/*.h"]), includes = ["newer_cuda"])
cc_library(name = "cuda_runtime", srcs = ["cuda/libcudart_static.a"], deps = [":cuda_headers"],
           linkopts = ["-ldl", "-lrt", "-pthread"])
"""

def _pkg_config(ctx, option, modules):
    result = ctx.execute(["pkg-config", option] + modules)
    if result.return_code != 0:
        fail("a library is missing; `./dev build` installs it:\n" + result.stderr)
    return {flag: None for flag in result.stdout.strip().split(" ") if flag}.keys()

def _program(ctx, name):
    path = ctx.which(name)
    if not path:
        fail("%s is missing; `./dev build` installs it" % name)
    return path

def _link_cuda(ctx):
    """Returns the toolkit's bin folder, or "" where there is no usable toolkit."""
    nvcc = ctx.which("nvcc")
    if not nvcc or ctx.os.environ.get("CKPT_CUDA") == "off":
        return ""
    root = str(nvcc.realpath.dirname.dirname)
    for include, lib in [
        (root + "/include", root + "/lib64"),
        (root + "/targets/x86_64-linux/include", root + "/targets/x86_64-linux/lib"),
    ]:
        if ctx.path(include + "/cuda.h").exists and ctx.path(lib + "/libcudart_static.a").exists:
            ctx.symlink(include, "cuda/include")
            ctx.symlink(lib + "/libcudart_static.a", "cuda/libcudart_static.a")
            for variable, link in _HEADERS.items():
                if ctx.os.environ.get(variable):
                    ctx.symlink(ctx.os.environ[variable], link)
            return root + "/bin"
    fail("found %s but not its cuda.h and libcudart_static.a; CKPT_CUDA=off builds without" % nvcc)

def _system_libraries(ctx):
    build = ['package(default_visibility = ["//visibility:public"])']
    for name, modules in _LIBRARIES.items():
        build.append("cc_library(name = %r, defines = %r, linkopts = %r)" % (
            name,
            [flag[2:] for flag in _pkg_config(ctx, "--cflags", modules) if flag.startswith("-D")],
            ["-Wl,--as-needed"] + _pkg_config(ctx, "--libs", modules),
        ))

    # It has no pkg-config module.
    build.append('cc_library(name = "grpc_reflection", linkopts = ["-lgrpc++_reflection"], deps = [":grpc"])')
    cuda_bin = _link_cuda(ctx)
    if cuda_bin:
        build.append(_CUDA_TARGETS)
    ctx.file("BUILD.bazel", "\n".join(build))
    ctx.file("tools.bzl", "CUDA_BIN = %r\nGRPC_PLUGIN = %r\nPROTOC = %r\n" % (
        cuda_bin,
        str(_program(ctx, "grpc_cpp_plugin")),
        str(_program(ctx, "protoc")),
    ))

system_libraries = repository_rule(
    implementation = _system_libraries,
    environ = ["CKPT_CUDA", "PATH", "PKG_CONFIG_PATH"] + _HEADERS.keys(),
    local = True,
)
