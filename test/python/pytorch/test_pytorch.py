"""Kernels under PyTorch's tracers, transforms and modes, and on its odd tensors."""

import io

import attn
import numpy
import pytest
import torch
from support import ATTENTION, assert_attention, normal, run_python
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit", "ignore:under vmap"
)
KERNEL = attn.load(ATTENTION)


def offsets(x):
    return torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[2]


def in_place(q, k, v):
    o = torch.empty_like(q)
    KERNEL(q, k, v, o=o)
    return o


FUNCTIONS = {
    "attention": lambda q, k, v: attn.attention(q, k, v, window=(9, 0), softcap=3.0),
    "varlen": lambda q, k, v: attn.attention_varlen(
        *[x[0].transpose(0, 1) for x in (q, k, v)], offsets(q), offsets(k)
    ),
    "decode": lambda q, k, v: attn.decode(q[:, :, :2], k, v),
    "custom": lambda q, k, v: attn.custom_attention_forward(q[:, :, 3:], k, v),
    "sdpa": lambda q, k, v: attn.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa with a mask": lambda q, k, v: attn.scaled_dot_product_attention(q, k, v, q @ k.mT > 0),
    "merge": lambda q, k, v: attn.merge([q, k], [v[..., 0].float(), v[..., 1].float()])[0],
    "kernel": lambda q, k, v: KERNEL(q, k, v, scale=0.2)[0],
    "kernel in place": in_place,
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def compile_whole(function, inputs, **options):
    torch._dynamo.reset()
    backend = "inductor" if inputs[0].is_cuda else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def trace(function, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return torch.jit.trace(function, inputs)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(*x),
    "make_fx, symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(*x),
    "make_fx, before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(*x),
    "jit.trace": trace,
    "export": lambda f, x: torch.export.export(Model(f), x).module(),
    "strict export": lambda f, x: torch.export.export(Model(f), x, strict=True).module(),
    "compile": compile_whole,
    "compile, dynamic": lambda f, x: compile_whole(f, x, dynamic=True),
    "functionalize": lambda f, _: torch.func.functionalize(f),
}


def inputs(place, length=20, outer=()):
    return tuple(normal(*outer, 1, 2, length, 16, device=place) for _ in range(3))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_holds_the_kernel(place, name, tracer):
    if (name, tracer) == ("kernel in place", "jit.trace"):
        with pytest.raises(attn.Error, match="cannot record that a kernel writes to 'o'"):
            trace(in_place, inputs(place))
        return
    traced, others = TRACERS[tracer](FUNCTIONS[name], inputs(place)), inputs(place)
    if (name, tracer) == ("kernel in place", "functionalize"):
        with pytest.raises(RuntimeError, match="attn::launch_into"):
            traced(*others)
        return

    assert torch.equal(traced(*others), FUNCTIONS[name](*others))


@pytest.mark.parametrize("tracer", ["make_fx, symbolic", "jit.trace", "compile, dynamic"])
def test_a_trace_keeps_the_diagonal_for_other_lengths(tracer):
    def function(q, k, v):
        return attn.scaled_dot_product_attention(q, k, v, is_causal=True)

    traced = TRACERS[tracer](function, (inputs("cpu", 21)[0], *inputs("cpu", 22)[1:]))
    for m, n in [(30, 30), (7, 30)]:
        others = (inputs("cpu", m)[0], *inputs("cpu", n)[1:])
        assert torch.equal(traced(*others), function(*others))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fake_and_meta_tensors(place, name):
    real = FUNCTIONS[name](*inputs(place))
    with FakeTensorMode() as mode:
        fake = FUNCTIONS[name](*[torch.empty(1, 2, 20, 16, device=place).half() for _ in range(3)])
    outside = FUNCTIONS[name](*map(mode.from_tensor, inputs(place))) if name != "varlen" else fake
    for result in (fake, outside, FUNCTIONS[name](*inputs("meta"))):
        assert (result.shape, result.stride(), result.dtype) == (
            real.shape,
            real.stride(),
            real.dtype,
        )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "kernel in place"])
def test_vmap(place, name, compiled):
    (q, _, v), k = inputs(place, outer=(3,)), inputs(place)[1]
    mapped = torch.vmap(FUNCTIONS[name], (0, None, 1))
    mapped = compile_whole(mapped, [q]) if compiled else mapped
    expected = torch.stack([FUNCTIONS[name](q[i], k, v[i]) for i in range(3)])
    assert torch.equal(mapped(q, k, v.movedim(0, 1)), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tangent_is_never_dropped(name):
    q, k, v = inputs("cpu")
    with pytest.raises(attn.Error, match="forward-mode"):
        torch.func.jvp(lambda q: FUNCTIONS[name](q, k, v), (q,), (k,))
    with forward_ad.dual_level(), pytest.raises(attn.Error, match="forward-mode"):
        FUNCTIONS[name](q, forward_ad.make_dual(k, q), v)


@pytest.mark.parametrize("order", ["attn, torch", "torch, attn"])
def test_a_saved_program_needs_only_the_import(order, tmp_path):
    (tmp_path / "factor.attn").write_text("FACTOR = 3")
    (tmp_path / "main.attn").write_text("""from factor import FACTOR
kernel scale(x: f16[N]) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        y[rows] = x[rows] * FACTOR""")
    kernel = attn.load(tmp_path / "main.attn")
    model, x = Model(lambda *qkv: kernel(attn.attention(*qkv).flatten())), inputs("cpu")
    for source in tmp_path.glob("*.attn"):
        source.unlink()
    torch.export.save(torch.export.export(model, x), tmp_path / "model.pt2")
    torch.save((x, model(*x)), tmp_path / "data.pt")
    script = f"""import {order}
x, y = torch.load("{tmp_path}/data.pt")
print(torch.equal(torch.export.load("{tmp_path}/model.pt2").module()(*x), y))"""
    assert run_python("-c", script).communicate()[0] == "True\n"


def test_importing_attn_imports_no_framework():
    script = "import attn, sys; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert run_python("-c", script).communicate()[0] == "[]\n"


def test_a_module_with_a_kernel_can_be_saved():
    torch.save(KERNEL, file := io.BytesIO())
    x = inputs("cpu")
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(restored(*x)[0], KERNEL(*x)[0])


@pytest.mark.parametrize("name", ["attention", "varlen", "decode", "custom", "sdpa"])
def test_autocast(place, name):
    q, k, v = (x.float() for x in inputs(place))
    with torch.autocast(place, torch.bfloat16):
        o = FUNCTIONS[name](q, k, v.bfloat16())
    assert torch.equal(o, FUNCTIONS[name](q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_lazily_negated_view(place):
    q, k, v = inputs(place)
    attn.attention(q, k, v)
    assert_attention(attn.attention(q, k, torch._neg_view(v)), q, k, -v)


def test_writing_in_place_is_seen_by_autograd(place):
    q, k, v = inputs(place)
    weight, o = torch.ones(16, device=place, requires_grad=True), torch.zeros_like(q)
    loss = (weight * o).sum()
    KERNEL(q, k, v, o=o)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(attn.Error, match="'o' requires a gradient"):
        KERNEL(q, k, v, o=o.requires_grad_())


def test_a_read_only_output_is_refused(tmp_path):
    q, k, v = (x.numpy() for x in inputs("cpu"))
    numpy.save(tmp_path / "o.npy", q)
    o = KERNEL(q, k, v, o=q.copy())[0]
    o.flags.writeable = False
    for output in (o, numpy.load(tmp_path / "o.npy", mmap_mode="r")):
        with pytest.raises(attn.Error, match="the output 'o' is read-only"):
            KERNEL(q, k, v, o=output)


@pytest.mark.parametrize("odd", [torch.Tensor.to_sparse, torch.Tensor.to_mkldnn])
def test_a_tensor_without_strides_is_refused(odd):
    q, k, v = (x.float() for x in inputs("cpu"))
    with pytest.raises(attn.Error, match="'k' is sparse or nested"):
        KERNEL(q, odd(k), v)


@pytest.mark.parametrize(
    "work",
    [
        "x = numpy.ones((1, 8, 40000, 64), 'float16'); start(); attn.attention(x, x, x)",
        "kernel = attn.compile(slow); start(); kernel._program.get_binary({}, Stage.CUBIN)",
    ],
    ids=["interpreter", "compiler"],
)
def test_ctrl_c_stops_within_a_second(work):
    slow = ATTENTION.read_text().replace(
        " * scale", " * scale" + "\n            scores = log(scores)" * 30
    )
    script = f"""import attn, numpy, os, signal, threading, time
from attn._core.native import Stage
slow = {slow!r}
def start():
    global sent
    sent = time.time() + 1
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    {work}
except KeyboardInterrupt:
    print(time.time() - sent)"""
    assert float(run_python("-c", script).communicate(timeout=100)[0]) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_graph_capture_under_other_allocators(setting):
    script = """import attn, torch
q = torch.randn(1, 2, 500, 64, device="cuda").half()
run = lambda: (attn.attention(q + 1, q, q), attn.decode(q[:, :, :1] + 1, q, q))
run()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    results = run()
q.normal_()
graph.replay()
print(all(map(torch.equal, results, run())))"""
    process = run_python("-c", script, PYTORCH_CUDA_ALLOC_CONF=setting)
    assert process.communicate()[0] == "True\n"


@pytest.mark.gpu
def test_dead_graphs_and_streams_hold_no_memory():
    script = """import attn, ctypes, torch
q = torch.randn(1, 2, 500, 64, device="cuda").half()
kernel, driver = attn.load("%s"), ctypes.CDLL("libcuda.so.1")
o, lse = kernel(q, q, q)
expected = o.clone()
def churn(rounds, launch):
    before = mallinfo().used
    for _ in range(rounds):
        driver.cuStreamCreate(ctypes.byref(stream := ctypes.c_void_p()), 1)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            launch()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            launch()
            graph.capture_end()
            graph.replay()
        torch.cuda.synchronize()
        del graph
        driver.cuStreamDestroy_v2(stream)
    return (mallinfo().used - before) // rounds
class Usage(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Usage
ours, theirs = lambda: kernel(q, q, q, o=o, lse=lse), lse.zero_
churn(300, ours)
# PyTorch and the driver keep something of each too.
growth = churn(500, ours) - churn(500, theirs)
print(torch.equal(o, expected), growth)"""
    is_right, growth = run_python("-c", script % ATTENTION).communicate()[0].split()
    assert is_right == "True" and int(growth) < 2000
