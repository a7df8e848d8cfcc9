"""Lets SGLang import without the gigabytes of libraries that these tests never reach."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = {
    *("aiohttp", "blake3", "compressed_tensors", "dill", "fastapi", "gguf", "jsonschema", "openai"),
    *("partial_json_parser", "referencing", "sentencepiece", "sgl_kernel", "starlette", "torchvision", "tvm_ffi"),
    *("uvicorn", "xgrammar"),
}
# It needs the real torchvision.
MODULES = ("sglang.srt.multimodal.exact_gpu_image_preprocess",)


class _Anything(type):
    """A class that can be subclassed, subscripted or used as a decorator, and whose attributes are such classes."""

    def __getattr__(cls, name):
        if name.startswith("_") or cls.__module__ != __name__:
            raise AttributeError(name)
        return _anything(name)

    def __getitem__(cls, key):
        return cls


def _anything(name):
    members = {
        "__module__": __name__,
        "__init__": lambda self, *args, **kwargs: None,
        "__init_subclass__": lambda cls, **kwargs: None,
        "__getattr__": lambda self, name: getattr(type(self), name),
        "__call__": lambda self, decorated: decorated,
        "__get_pydantic_core_schema__": lambda *_: {"type": "any"},
    }
    return _Anything(name, (), members)


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _anything(name))
        return getattr(self, name)


class _Finder(MetaPathFinder, Loader):
    """It comes last, so a package that is installed is used."""

    def find_spec(self, name, path, target=None):
        package, _, submodule = name.partition(".")
        if isinstance(sys.modules.get(package), _Module) if submodule else package in PACKAGES:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def install():
    # transformers notes what is installed when it is imported, and must not take these for real.
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.append(_Finder())
    sys.modules.update({name: _Module(name) for name in MODULES})
