"""Images as callers have them, turned into patches and into spans of the prompt."""

from hybridlm.inputs.images.prepared import ImageSpan, PreparedImage, PreprocessedImage
from hybridlm.inputs.images.settings import NO_TOWER, ImageSettings, NoImages

__all__ = ["NO_TOWER", "ImageSettings", "ImageSpan", "NoImages", "PreparedImage", "PreprocessedImage"]
