# python/CMakeLists.txt writes the module.
TORCH_VERSION: str
