"""Building with and without the CUDA Toolkit. Without it, the two rules make nothing."""

load("@system//:tools.bzl", "CUDA_BIN")

_NVCC = CUDA_BIN + "/nvcc -std=c++20 -I. -arch=all-major --expt-relaxed-constexpr -Werror all-warnings"

def if_cuda(with_cuda, without = []):
    return with_cuda if CUDA_BIN else without

def cuda_image(name, src, hdrs, symbol):
    """Compiles kernels for every major GPU architecture into NAME.cc, as the array `symbol`.

    Args:
      name: the target, and the stem of the file that it writes.
      src: the .cu file.
      hdrs: the project's headers that it includes.
      symbol: the C name of the array, which cuModuleLoadData takes.
    """
    if CUDA_BIN:
        native.genrule(
            name = name,
            srcs = [src] + hdrs,
            outs = [name + ".cc"],
            cmd = " && ".join([
                "%s -fatbin -o $@.fatbin $(location %s)" % (_NVCC, src),
                "%s/bin2c --type longlong --name %s $@.fatbin > $@" % (CUDA_BIN, symbol),
                "rm $@.fatbin",
            ]),
        )

def cuda_object(name, src, hdrs):
    """Compiles a .cu file into NAME.o, which needs `@system//:cuda_runtime`.

    Args:
      name: the target, and the stem of the file that it writes.
      src: the .cu file.
      hdrs: the project's headers that it includes.
    """
    if CUDA_BIN:
        native.genrule(
            name = name,
            srcs = [src] + hdrs,
            outs = [name + ".o"],
            cmd = "%s -O2 -Xcompiler -fPIC -c -o $@ $(location %s)" % (_NVCC, src),
        )

def cuda_function_list(name, src):
    """Writes NAME.s: `src`, a line `export SYMBOL` for each function of cuda.h, and `finish`.

    Args:
      name: the target, and the stem of the file that it writes.
      src: the assembly that defines the two macros.
    """
    if CUDA_BIN:
        # Together, these declare every version of a function.
        views = "-DNDEBUG -DCUDA_API_PER_THREAD_DEFAULT_STREAM -D__CUDA_API_VERSION_INTERNAL"
        native.genrule(
            name = name,
            srcs = [src],
            outs = [name + ".s"],
            cmd = " ".join([
                "{ cat $<; for view in %s; do" % views,
                "%s/nvcc -E -Xcompiler -P -x c++ $$view -include cuda.h /dev/null; done |" % CUDA_BIN,
                r"tr '\n' ' ' | grep -oE '[;}] *CUresult +cu[A-Z]\w+' | sed 's/.* /export /' | sort -u;",
                "echo finish; } >$@",
            ]),
        )
