"""When a plan's steps run, and where their buffers live."""
