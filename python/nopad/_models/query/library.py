"""Imports transformers, and loads its checkpoints by name."""

import re
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from nopad._models.downloads import explain_download_errors
from nopad._tracing.adapters.versions import check_transformers_version

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel


def import_transformers() -> ModuleType:
    try:
        transformers, *_ = map(import_module, ("transformers", "scipy", "timm"))
    except ImportError as error:
        message = f"this model needs {error.name}: pip install 'nopad[transformers]'"
        raise ImportError(message) from error
    check_transformers_version(transformers.__version__)
    return transformers


def is_transformers_checkpoint(name: str | Path) -> bool:
    """Return whether `name` is a `save_pretrained` directory or a Hub NAME[@REVISION]."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file()
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", name):
        return False
    # A mistyped path must not be looked up on the Hub.
    is_file_name = path.suffix in (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".onnx")
    return not is_file_name and not Path(path.parts[0]).is_dir()


def read_checkpoint(name: str) -> tuple["PreTrainedModel", "BaseImageProcessor"]:
    """Load a model and its processor, without running any code from the checkpoint."""
    transformers = import_transformers()
    repo_id, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    verbosity = transformers.logging.get_verbosity()
    try:
        with explain_download_errors(name, "pass a directory that save_pretrained wrote"):
            # Load the config first: only AutoConfig's error says why a download failed.
            config = transformers.AutoConfig.from_pretrained(repo_id, **options)
            processor = transformers.AutoImageProcessor.from_pretrained(repo_id, **options)
            transformers.logging.set_verbosity_error()  # Key mismatches are reported below.
            model, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
                repo_id, config=config, dtype="float32", output_loading_info=True, **options
            )
    except ConnectionError as error:
        raise ValueError(str(error)) from error
    except Exception as error:
        raise ValueError(f"{name}: {str(error).strip().splitlines()[0]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing_keys := loading_info["missing_keys"]:
        raise ValueError(f"{name}: the checkpoint has no weights for {min(missing_keys)}")
    if unused_keys := [
        key for key in loading_info["unexpected_keys"] if "num_batches_tracked" not in key
    ]:
        warnings.warn(f"{name}: the model does not use the weight {min(unused_keys)}", stacklevel=2)
    return model, processor
