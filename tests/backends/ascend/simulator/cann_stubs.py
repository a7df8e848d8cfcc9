"""Builds stand-ins for CANN's libraries: the one argument is their folder. It needs torch_npu installed, gcc and nm.

With them on LD_LIBRARY_PATH, torch_npu imports and finds one device, whose memory is host memory. $SIMULATED_SOC names
it, and $SIMULATED_CANN the release. Each kernel that we call jumps to a hook that `on_wheel` sets, and any other kernel
fails. With the subfolder `traced` first on the path, every kernel exists, does nothing and tells `trace` of its call.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

# The leading parameters of each aclnn<Kernel>GetWorkspaceSize, under the names that the op's schema gives them.
# A tensor has no mark; the others are `int`, `bool`, `float`, `str` and `list` (of tensors), and results are `out`.
_MASK = "sparse_mode:int pre_tokens:int next_tokens:int"
_ATTENTION = (
    "query key value sparse_indices block_table actual_seq_lengths_query actual_seq_lengths_kv query_rope key_rope {} "
    f"scale_value:float sparse_block_size:int layout_query:str layout_kv:str {_MASK} attention_mode:int "
    "return_softmax_lse:bool out:out max:out sum:out"
)
_INDEXER_REQUESTS = "actual_seq_lengths_query actual_seq_lengths_key block_table"
_INDEXER_OPTIONS = f"layout_query:str layout_key:str sparse_count:int {_MASK}"
KERNELS = {
    "SparseFlashAttention": ("npu_sparse_flash_attention", _ATTENTION.format("")),
    "SparseFlashAttentionV2": ("npu_sparse_flash_attention", _ATTENTION.format("sinks")),
    "KvQuantSparseFlashAttention": (
        "npu_kv_quant_sparse_flash_attention",
        "query key value sparse_indices key_dequant_scale value_dequant_scale block_table actual_seq_lengths_query "
        "actual_seq_lengths_kv scale_value:float key_quant_mode:int value_quant_mode:int sparse_block_size:int "
        f"layout_query:str layout_kv:str {_MASK} attention_mode:int quant_scale_repo_mode:int tile_size:int "
        "rope_head_dim:int out:out",
    ),
    "LightningIndexer": (
        "npu_lightning_indexer",
        f"query key weights {_INDEXER_REQUESTS} {_INDEXER_OPTIONS} return_value:bool indices:out values:out",
    ),
    "QuantLightningIndexer": (
        "npu_quant_lightning_indexer",
        f"query key weights query_dequant_scale key_dequant_scale {_INDEXER_REQUESTS} query_quant_mode:int "
        f"key_quant_mode:int {_INDEXER_OPTIONS} indices:out",
    ),
    "AttentionUpdate": ("npu_attention_update", "lse:list local_out:list update_type:int out:out merged:out"),
    "ScatterNdUpdate": ("npu_scatter_nd_update_", "input indices updates"),
}
_C_TYPES = {"int": "long", "bool": "_Bool", "float": "double"}

_RUNTIME = """
#include <stdlib.h>
#include <string.h>
static int current = -1;
char recent_error[1024];
const char *aclGetRecentErrMsg(void) { return recent_error; }
const char *aclrtGetSocName(void) { return getenv("SIMULATED_SOC"); }
int aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }
int aclrtSetDevice(int device) { current = device; return 0; }
int aclrtGetDevice(int *device) { *device = current; return current < 0 ? 107002 /* no context */ : 0; }
int aclrtGetCurrentContext(void **context) { *context = &current; return 0; }
int aclrtGetSysParamOpt(int option, long *value) { *value = 0; return 0; }
int aclrtGetMemInfo(int kind, size_t *free, size_t *total) { *free = *total = 16ul << 30; return 0; }
int aclsysGetCANNVersion(int package, char *version) { strcpy(version, getenv("SIMULATED_CANN")); return 0; }
int aclsysGetVersionStr(char *package, char *version) { strcpy(version, getenv("SIMULATED_CANN")); return 0; }
int aclrtQueryEventStatus(void *event, int *is_done) { *is_done = 1; return 0; }

void (*observer)(const char *event, const int *dtypes);
static int observe(const char *event) { if (observer) observer(event, NULL); return 0; }
static int copy(void *to, void *from, size_t bytes, int kind) {
  memmove(to, from, bytes);
  return kind == 3 /* within the device */ ? 0 : observe("copy");
}
static int compile(void) { observe("compile"); return !observer; }
"""
_RUNTIME_FAMILIES = {
    "(void **memory, size_t bytes) { return posix_memalign(memory, 512, bytes); }": "Malloc MallocAlign32 MallocHost",
    "(void *memory) { free(memory); return 0; }": "Free FreeHost",
    "(void *to, size_t room, void *from, size_t bytes) { return copy(to, from, bytes, 0); }": "Memcpy",
    "(void *to, size_t room, void *from, size_t bytes, int way) { return copy(to, from, bytes, way); }": "MemcpyAsync",
    "(void **handle) { *handle = malloc(1); return 0; }": (
        "CreateStream CreateStreamWithConfig CreateEventWithFlag CreateEventExWithFlag"
    ),
    '(void) { return observe("wait"); }': (
        "SynchronizeStream SynchronizeStreamWithTimeout SynchronizeEvent SynchronizeDevice"
    ),
}
# torch_npu finds these with dlsym, so nm does not list them.
_LOOKED_UP = """aclSetCompileopt aclrtCtxSetSysParamOpt aclrtSetSysParamOpt aclrtDestroyStreamForce
aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode
aclrtSetStreamOverflowSwitch"""

_DESCRIPTORS = """
#include <stdlib.h>
#include <string.h>
typedef struct { long rank, dtype, offset, shape[8], strides[8]; void *data; } Tensor;
typedef struct { long count; Tensor *items[]; } List;
Tensor *aclCreateTensor(long *shape, long rank, int dtype, long *strides, long offset, int format,
                        long *storage_shape, long storage_rank, void *data) {
  Tensor *tensor = malloc(sizeof(Tensor));
  *tensor = (Tensor){.rank = rank, .dtype = dtype, .offset = offset, .data = data};
  memcpy(tensor->shape, shape, rank * sizeof(long));
  memcpy(tensor->strides, strides, rank * sizeof(long));
  return tensor;
}
List *aclCreateTensorList(Tensor **items, long count) {
  List *list = malloc(sizeof(List) + count * sizeof(Tensor *));
  list->count = count;
  memcpy(list->items, items, count * sizeof(Tensor *));
  return list;
}
int aclDestroyTensor(Tensor *tensor) { free(tensor); return 0; }
int aclDestroyTensorList(List *list) {
  for (long i = 0; list && i < list->count; ++i) free(list->items[i]);
  free(list);
  return 0;
}
"""
# Traced tensors lie in one array, so that a kernel can tell them among its leading arguments. A list stands as its
# last tensor, or as one of the dtype UNEVEN_LIST if its shapes differ.
TRACED_ARGUMENTS, UNEVEN_LIST = 6, 1000
_TRACED = f"""
enum {{ MOST = 1024 }};
typedef struct {{ long dtype, shape_hash; }} Tensor;
static Tensor tensors[MOST];
static int made, anything;
extern void (*observer)(const char *event, const int *dtypes);
Tensor *aclCreateTensor(long *shape, long rank, int dtype) {{
  Tensor *tensor = tensors + (made = (made + 1) % MOST);
  *tensor = (Tensor){{dtype, rank}};
  for (long i = 0; i < rank && tensor->shape_hash; ++i)
    tensor->shape_hash = shape[i] ? tensor->shape_hash * 1021 + shape[i] : 0;
  return tensor;
}}
Tensor *aclCreateTensorList(Tensor **items, long count) {{
  for (long i = 1; i < count; ++i) {{
    const int are_given = items[i] && items[i - 1] && items[i]->shape_hash && items[i - 1]->shape_hash;
    if (are_given && items[i]->shape_hash != items[i - 1]->shape_hash) return aclCreateTensor(0, 0, {UNEVEN_LIST});
  }}
  return items[count - 1];
}}
static int report(const char *kernel, Tensor **arguments) {{
  int found[{TRACED_ARGUMENTS}];
  for (int i = 0; i < {TRACED_ARGUMENTS}; ++i)
    found[i] = arguments[i] >= tensors && arguments[i] < tensors + MOST ? arguments[i]->dtype : -1;
  if (observer) observer(kernel, found);
  return 0;
}}
#define KERNEL(name) \\
  int name(void) {{ return 0; }} \\
  int name##GetWorkspaceSize(void *a, void *b, void *c, void *d, void *e, void *f) {{ \\
    return report(#name, (Tensor *[]){{a, b, c, d, e, f}}); \\
  }}
"""
_OTHER_ARGUMENTS = ("Scalar", "IntArray", "FloatArray", "BoolArray", "ScalarList")


def parameters(kernel: str) -> list[tuple[str, str]]:
    """Each parameter's name and kind."""
    return [(name, kind or "tensor") for name, _, kind in (word.partition(":") for word in KERNELS[kernel][1].split())]


def _package() -> Path:
    return Path(importlib.util.find_spec("torch_npu").origin).parent


def _runtime_source() -> str:
    source, package = _RUNTIME, _package()
    source += "".join(f"int aclopCompileAndExecute{suffix}(void) {{ return compile(); }}\n" for suffix in ("", "V2"))
    for body, names in _RUNTIME_FAMILIES.items():
        source += "".join(f"int aclrt{name}{body}\n" for name in names.split())
    libraries = [package / "lib/libtorch_npu.so", package / "lib/libtensorpipe.so", *package.glob("_C*.so")]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    needed = {*re.findall(r" U ((?:acl|rt[A-Z]|Msprof|Hccl)\w*)$", listing, re.MULTILINE), *_LOOKED_UP.split()}
    rest = needed - set(re.findall(r"(acl\w+)\(", source))
    return source + "".join(f"long {name}(void) {{ return 0; }}\n" for name in sorted(rest))


def _kernel_source(kernel: str) -> str:
    declared = ", ".join(f"{_C_TYPES.get(kind, 'void *')} {name}" for name, kind in parameters(kernel))
    passed = ", ".join(name for name, _ in parameters(kernel))
    return f"""
int (*hook{kernel})({declared});
int aclnn{kernel}GetWorkspaceSize({declared}, long *workspace, void **executor) {{
  *workspace = 0;
  *executor = &hook{kernel};
  return hook{kernel} ? hook{kernel}({passed}) : 1;
}}
int aclnn{kernel}(void) {{ return 0; }}
"""


def _traced_source() -> str:
    """Every kernel whose name torch_npu holds."""
    names = re.findall(rb"aclnn[A-Z][A-Za-z0-9]+", (_package() / "lib/libtorch_npu.so").read_bytes())
    kernels = sorted({name.decode().removesuffix("GetWorkspaceSize") for name in names})
    lines = [f"void *aclCreate{kind}(void) {{ return &anything; }}" for kind in _OTHER_ARGUMENTS]
    lines += [f"int aclDestroy{kind}(void) {{ return 0; }}" for kind in ("Tensor", "TensorList", *_OTHER_ARGUMENTS)]
    return "\n".join([_TRACED, *lines, *(f"KERNEL({kernel})" for kernel in kernels)])


def _compile(source: str, library: Path, *options: str) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, *options], input=source, text=True, check=True
    )


def build(folder: Path) -> None:
    runtime = _runtime_source()
    sources = {
        "ascendcl": runtime,
        "acl_op_compiler": "\n".join(line for line in runtime.splitlines() if re.search("ParamOpt|Compileopt", line)),
        "opapi": _DESCRIPTORS + "".join(map(_kernel_source, KERNELS)),
        **dict.fromkeys(("hccl", "ge_runner", "graph", "acl_tdt_channel"), ""),
    }
    for name, source in sources.items():
        _compile(source, folder / f"lib{name}.so")
    _compile(_traced_source(), folder / "traced/libopapi.so", f"-L{folder}", "-lascendcl")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
