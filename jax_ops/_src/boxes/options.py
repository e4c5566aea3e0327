"""The static options of non-maximum suppression."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    """The op takes the boxes, their scores, each image's IoU threshold, and any classes.

    A box that is no candidate has the score -inf. A class is one or two int32 words.
    """

    max_output: int
