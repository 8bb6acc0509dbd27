"""The query-based detectors of transformers. That library is imported only on first use."""
