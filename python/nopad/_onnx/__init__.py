"""The ONNX importer. It needs the extra `nopad[onnx]`, so it is imported only on first use."""
