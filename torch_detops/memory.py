"""The memory that the CPU kernels keep between calls."""

from ._extension import native


def empty_cache() -> None:
    """Frees the two spare blocks, of at most 256 MiB each, that large CPU outputs leave behind.

    Those are the gradients of `multibox_loss` and `detection_output`, and `pr_curve` and
    `pr_scores`. Tensors that are still in use are not affected.
    """
    native.detops_free_spare_blocks()
