"""What a transfer must know of the GPUs that its tensors are on. Only those need PyTorch."""

_peak_reserved: dict[int, int] = {}


def stream_of(gpus: set[int]) -> int:
    """The CUDA stream that orders work on the tensors of these GPUs.

    The library follows one stream, and on the other GPUs their default streams.
    """
    if not gpus:
        return 0
    import torch

    first, *others = sorted(gpus)
    for gpu in others:
        torch.cuda.default_stream(gpu).wait_stream(torch.cuda.current_stream(gpu))
    return int(torch.cuda.current_stream(first).cuda_stream)


def headroom(gpus: set[int]) -> int:
    """How much more memory than it has now the allocator has ever had, on any of these GPUs."""
    import torch

    most = 0
    for gpu in gpus:
        reserved = torch.cuda.memory.memory_stats_as_nested_dict(gpu)["reserved_bytes"]["all"]
        # Training loops reset the allocator's own peak.
        _peak_reserved[gpu] = max(_peak_reserved.get(gpu, 0), reserved["peak"])
        most = max(most, _peak_reserved[gpu] - reserved["current"])
    return most
