"""The implementation of `nopad evaluate`: COCO metrics, error analysis and reports."""
