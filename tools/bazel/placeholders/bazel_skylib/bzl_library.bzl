"""A bzl_library that does nothing."""

def bzl_library(**_kwargs):
    pass
