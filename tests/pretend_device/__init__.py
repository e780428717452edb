"""A pretend CUDA device, for Linux with a CUDA build of torch and g++. No GPU or driver is needed.

    import pretend_device  # before torch; the first import compiles for 20 s, into the temp folder
    learn.to_fp16().fine_tune(1)  # on "cuda:0"

`make test-cuda` loads it as a pytest plugin when there is no GPU.

Only the CUDA runtime and the kernels are replaced. So these are torch's own: `is_cuda`, autocast and its cache,
`GradScaler`, the generators, streams, events, pinned memory, the caching allocator with its peak and its limit,
`set_sync_debug_mode`, the autograd engine's device thread, and the refusal of `.numpy()`.

Like a real device, it
- refuses an operation on tensors of two devices, except for scalars and indices on the host;
- leaves the target of a non-blocking copy to the host full of 0xFF until something waits for it;
- fails every later call once a kernel has met an index out of range (a device-side assert);
- fails every call in a forked process;
- can be kept busy by `work`, which returns at once: events are reached, and waits end, only when it is done.

It has no cuDNN, fused attention, Triton, CUDA graphs, NCCL, or sparse or nested tensors. The arithmetic is the CPU's,
with products in half precision summed in float32, so it says nothing of speed, TF32, or the noise of atomic sums.
"""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

assert "torch" not in sys.modules, "import pretend_device before torch"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _built(file, *flags):
    "The path of a shared library made of the source in `file`."
    source, site = Path(__file__).with_name(file).read_text(), _TORCH.parent
    # NVIDIA's wheel lacks the `crt` folder, which Triton's has.
    folders = [_TORCH / "include", *site.glob("nvidia/*/include"), site / "triton/backends/nvidia/include"]
    command = [
        "g++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        *(f"-I{folder}" for folder in folders),
        "-xc++",
        "-",
        *flags,
    ]
    key = hashlib.sha1(f"{source}{command}{(_TORCH / 'version.py').read_text()}".encode()).hexdigest()[:12]
    path = Path(tempfile.gettempdir()) / f"pretend_device_{key}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", draft], input=source, text=True, check=True)
        draft.replace(path)
    return str(path)


# Under the driver's name, since torch opens that to ask whether there is a context.
_runtime = ctypes.CDLL(_built("runtime.cpp", "-O1", "-Wl,-soname,libcuda.so.1"), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

_kernels = ctypes.CDLL(_built("kernels.cpp", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-lc10_cuda"))

_NO_KERNEL = """empty empty_strided resize_ set_ is_set_to as_strided view _reshape_alias unfold view_as_real
    view_as_complex record_stream _local_scalar_dense _efficientzerotensor _fused_sdp_choice""".split()
_IN_FLOAT = "mm addmm bmm baddbmm mv dot convolution convolution_backward".split()
_WAITS = "nonzero masked_select equal _unique _unique2 unique_dim unique_consecutive bincount".split()
_ASSERTS = """index index_select _index_put_impl_ index_add index_add_ gather scatter scatter_ scatter_add scatter_add_
    scatter_reduce take _embedding_bag _embedding_bag_forward_only nll_loss_forward nll_loss2d_forward
    binary_cross_entropy multinomial""".split()


def work(seconds):
    "Queue a kernel that takes this long."
    _runtime.pretend_work(ctypes.c_double(seconds))


def _lstm_cell(given, hidden, c, given_bias=None, hidden_bias=None):
    gates = given.float() + hidden + (0 if given_bias is None else given_bias + hidden_bias)
    i, f, g, o = (part.tanh() if n == 2 else part.sigmoid() for n, part in enumerate(gates.chunk(4, 1)))
    c = f * c + i * g
    return tuple(t.to(given.dtype) for t in (o * c.tanh(), c, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(dh, dc, before, after, gates, has_bias):
    (i, f, g, o), squashed, dh = gates.float().chunk(4, 1), after.float().tanh(), 0 if dh is None else dh
    dc = dh * o * (1 - squashed**2) + (0 if dc is None else dc)
    parts = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)
    found = torch.cat(parts, 1).to(gates.dtype)
    return found, (dc * f).to(gates.dtype), found.sum(0) if has_bias else None


def _gru_cell(given, hidden, h, given_bias=None, hidden_bias=None):
    a, b = (x.float() + (0 if bias is None else bias) for x, bias in ((given, given_bias), (hidden, hidden_bias)))
    (a_r, a_z, a_n), (b_r, b_z, b_n) = a.chunk(3, 1), b.chunk(3, 1)
    r, z = (a_r + b_r).sigmoid(), (a_z + b_z).sigmoid()
    n = (a_n + r * b_n).tanh()
    return tuple(t.to(given.dtype) for t in (n + z * (h - n), torch.cat([r, z, n, h.float(), b_n], 1)))


def _gru_cell_backward(dh, saved, has_bias):
    r, z, n, h, b_n = saved.float().chunk(5, 1)
    dz, dn = dh * (h - n) * z * (1 - z), dh * (1 - z) * (1 - n**2)
    dr = dn * b_n * r * (1 - r)
    found = [torch.cat([dr, dz, last], 1).to(saved.dtype) for last in (dn, dn * r)]
    return *found, (dh * z).to(saved.dtype), *(t.sum(0) if has_bias else None for t in found)


def _install():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        stem, _, overload = name.partition(".")
        wanted = (has(full, "CUDA") and has(full, "CPU")) or name in ("copy_", "convolution", "convolution_backward")
        wanted = wanted or (stem.startswith("_foreach") and has(full, "CUDA"))
        if space == "aten" and wanted and stem not in _NO_KERNEL:
            tags = getattr(getattr(torch.ops.aten, stem), overload or "default").tags
            random = torch.Tag.nondeterministic_seeded in tags
            flags = (name in _IN_FLOAT) + 2 * (stem in _WAITS) + 4 * random + 8 * (stem in _ASSERTS)
            _kernels.send_to_cpu(space.encode(), name.encode(), flags)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CUDA")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "CUDA")
    library.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "CUDA")
    # Only torch's C++ is told that cuDNN is off, since fastai's `to_non_native_fp16` asserts that it is on.
    torch.backends.cudnn.enabled, torch.backends.cudnn.is_acceptable = False, lambda tensor: False
    type(torch.backends.cudnn).enabled = True
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    return library


@contextmanager
def _no_stderr():
    "torch warns from C++ that a kernel has been replaced."
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


with _no_stderr():
    _library = _install()
