"""Nothing that Python can do to an array, a handle or a process leaves the library with a stale
address. Cases that would end the process run in one of their own.
"""

import copy
import gc
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import nibble
from layers import Backend, assert_same_bits
from nibble import Encoding
from nibble.testing.reference import decode
from test_binding import run_python
from test_nn import EXPERTS, K, N, inputs, linear, moe


def fill_freed_memory(like):
    return [torch.full_like(like.view(torch.uint8), 0x33) for _ in range(8)]


def move(tensor):
    """To another address, with the same values, freeing the old."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        storage.share_memory_()
    else:
        storage.resize_(2 * storage.nbytes())


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)


# Each leaves a tensor that no call may take.
SPOILERS = {
    "emptied storage": lambda t: t.untyped_storage().resize_(0),
    "shrunk storage": shrink,
    "resize_": lambda t: t.resize_(*t.shape[:-1], t.shape[-1] + 1),
    "set_": lambda t: t.set_(),
    "other type": lambda t: setattr(t, "data", t.data.to(torch.float64)),
}


def calls(on):
    """Every kind of call by name, as a function and the tensors that it reads or writes."""
    sample, device = on.sample, on.device
    op = nibble.prepare(nibble.pack(sample.weights("nvfp4", N, K), "nvfp4"), max_m=64)
    layer, quantizer = moe(on).op, nibble.Quantizer("nvfp4", device, consumer=op)
    standard = nibble.Quantizer("nvfp4", device)
    sinkhorn = nibble.Sinkhorn(2, device)

    def x():
        return sample.floats(4, K, torch.bfloat16).clone()

    def scale():
        return on.tensor([0.01])

    def on_matrix(function, matrix):
        return lambda *_: function(matrix), [*matrix.tensors.values()]

    def norm_call():
        weight = sample.normal(K)
        norm = nibble.Norm(K, device, torch.bfloat16, mixing="add", weight=weight)
        return lambda r, x, _: norm(r, x).bf16, [x(), x(), weight]

    def on_prepared():
        prepared = quantizer.prepared(x())
        return lambda _: op(prepared), [prepared.data]

    def into_matrix():
        out, source = standard(x()), x()
        return lambda *_: standard(source, out=out).data.clone(), [*out.tensors.values()]

    return {
        "Op": lambda: (
            lambda x, b, s, r: op(x, bias=b, tensor_scale=s, row_weights=r),
            [x(), torch.nn.Parameter(sample.normal(N), False), scale(), sample.normal(4)],
        ),
        "Op into out": lambda: (lambda x, y: op(x, out=y).clone(), [x(), op(x())]),
        "Op on a Matrix": lambda: on_matrix(op, standard(x())),
        "Op on Prepared": on_prepared,
        "MoE": lambda: (
            lambda x, ids, r, b: layer(x, ids, r, down_bias=b),
            [x(), sample.integers(0, 4, 4, 2), sample.normal(4, 2), sample.normal(EXPERTS, K)],
        ),
        "Quantizer": lambda: (lambda x, s: standard(x, tensor_scale=s).data, [x(), scale()]),
        "Quantizer into out": into_matrix,
        "Quantizer.prepared": lambda: (lambda x: op(quantizer.prepared(x)), [x()]),
        "Norm": norm_call,
        "Sinkhorn": lambda: (sinkhorn, [sample.normal(3, 4), scale(), sample.normal(4)]),
        "pack": lambda: on_matrix(lambda m: nibble.pack(m).unpack().data, standard(x())),
        "dequantize": lambda: on_matrix(nibble.dequantize, standard(x())),
    }


def test_tensors_may_move_between_calls(device):
    for name, make in calls(Backend(device)).items():
        call, tensors = make()
        want = call(*tensors)
        for tensor in tensors:
            move(tensor)
            _filled = fill_freed_memory(tensor)
            assert_same_bits(call(*tensors), want, name)


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_tensor_that_changed_in_place_is_refused(device, spoiler):
    for name, make in calls(Backend(device)).items():
        for index in range(len(make()[1])):
            if (name, spoiler) == ("Op on Prepared", "resize_"):
                continue  # spare bytes do no harm
            call, tensors = make()
            call(*tensors)
            SPOILERS[spoiler](tensors[index])
            with pytest.raises(nibble.Error):
                call(*tensors)
                pytest.fail(f"{name} took its tensor {index}")


def test_tensors_that_are_not_in_memory_are_refused():
    op = linear(Backend("cpu")).op
    x = torch.ones(2, K, dtype=torch.bfloat16)
    op(x)
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    for odd in (x.to_sparse(), x.to_mkldnn(), torch.nested.as_nested_tensor(x), fake):
        with pytest.raises(nibble.Error, match="x is .*nested"):
            op(odd)


def test_a_read_only_matrix_is_not_written():
    quantizer, x = nibble.Quantizer("mxfp8", "cpu"), np.ones((2, 32), np.float32)
    out = quantizer(x)
    out.scales.flags.writeable = False
    with pytest.raises(nibble.Error, match="scales is read-only"):
        quantizer(x, out=out)


def test_a_modules_packed_memory_cannot_be_taken_away(device):
    on = Backend(device)
    layer = linear(on)
    (x,) = inputs(on, layer)
    want, memory = layer(x), layer.packed_weight
    with pytest.raises(RuntimeError, match="not resizable"):
        memory.untyped_storage().resize_(0)
    for change in (memory.share_memory_, layer.share_memory, memory.set_):
        change()
        _filled = fill_freed_memory(layer.op.weights._memory)
        assert_same_bits(layer(x), want)
    assert layer.bias.is_shared()


def test_the_callers_own_packed_memory_is_watched(device):
    on = Backend(device)
    matrix, x = on.sample.weights("mxfp4", N, K), on.sample.floats(2, K, torch.bfloat16)
    memory = torch.empty_like(nibble.pack(matrix).memory)
    weights = nibble.pack(matrix, memory=memory)
    op, alias = nibble.prepare(weights, max_m=2), memory[:]
    want = op(x)
    memory.set_()
    assert_same_bits(op(x), want)
    move(alias)
    uses = op, lambda _: weights.unpack(), lambda _: weights.repack(matrix)
    for use in (*uses, lambda _: nibble.prepare(weights)):
        with pytest.raises(nibble.Error, match="moved or resized"):
            use(x)


def test_weights_keep_their_own_column_order(device):
    matrix = Backend(device).sample.weights(Encoding("int4", 32, column_order=True), 8, 64)
    want, weights = decode(matrix), nibble.pack(matrix)
    matrix.column_order.copy_(matrix.column_order.flip(0))
    weights.unpack().column_order.zero_()
    assert torch.equal(decode(weights.unpack()), want)


def test_sizes_that_the_library_trusts_are_read_only():
    op = linear(Backend("cpu")).op
    for owner, name in ((op, "out_cols"), (op, "weights"), (op.weights, "memory")):
        with pytest.raises(AttributeError, match=f"{name} is read-only"):
            setattr(owner, name, None)
    norm, x = nibble.Norm(K, "cpu", torch.float32, weight=torch.ones(K)), torch.ones(1, K)
    norm.weight = 2 * norm.weight
    assert norm(x).f32.min() > 1.99
    norm.weight = torch.ones(2)
    with pytest.raises(nibble.Error, match="weight has shape"):
        norm(x)


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_outlives_its_original(device, copier):
    on = Backend(device)
    x, logits = on.sample.floats(4, K, torch.bfloat16), on.sample.normal(4, 4)

    def quantizer():
        op = linear(on, acts="mxfp8").op
        return nibble.Quantizer("mxfp8", device, activation="gelu", consumer=op)

    ordered = "int4_g32_zeros_ordered"
    for make, use in [
        (lambda: linear(on, ordered).op.weights, lambda w: nibble.prepare(w, max_m=4)(x)),
        (lambda: linear(on, activation="silu").op, lambda op: op(x)),
        (lambda: moe(on).op, lambda layer: layer(x, logits=logits)),
        (quantizer, lambda q: q.consumer(q.prepared(x))),
        (lambda: nibble.Norm(K, device, x.dtype, weight=x[0].clone()), lambda n: n(x).bf16),
        (lambda: nibble.Sinkhorn(2, device, iterations=3), lambda s: s(logits)),
        (lambda: on.sample.weights("nvfp4", N, K), nibble.dequantize),
    ]:
        original = make()
        want, other = use(original), COPIERS[copier](original)
        del original
        assert_same_bits(use(other), want)


def test_a_handle_has_one_owner():
    op, x = linear(Backend("cpu")).op, torch.ones(1, K, dtype=torch.bfloat16)
    want = op(x)
    assert copy.copy(op.handle) is op.handle
    assert_same_bits(op(x), want)


def test_numpy_weights_are_pickled_as_numpy():
    w = np.arange(8 * 32, dtype=np.float16).reshape(8, 32)
    unpacked = pickle.loads(pickle.dumps(nibble.pack(w, "f16"))).unpack()
    assert isinstance(unpacked.data, np.ndarray) and (unpacked.data == w).all()


@pytest.mark.gpu
def test_weights_follow_a_map_location():
    matrix = Backend("cuda").sample.weights("mxfp4", N, K)
    weights = through_torch_save(nibble.pack(matrix), map_location="cpu")
    assert (str(weights.device), weights.problem.target) == ("cpu", "cpu")
    assert torch.equal(decode(weights.unpack()), decode(matrix).cpu())


def test_what_cannot_be_pickled_says_so(tmp_path):
    op = linear(Backend("cpu"), acts="mxfp8").op
    prepared = nibble.Quantizer("mxfp8", "cpu", consumer=op).prepared(torch.ones(1, K))
    assert_same_bits(op(copy.deepcopy(prepared)), op(prepared))
    save_file({"a.weight": torch.ones(2, 32)}, tmp_path / "a.safetensors")
    for value in (prepared, nibble.Model(tmp_path / "a.safetensors")):
        with pytest.raises(nibble.Error, match="pickle"):
            pickle.dumps(value)


def test_another_device_is_refused(device):
    on = Backend(device)
    layer = linear(on)
    weights, (x,) = layer.op.weights, inputs(on, layer)
    others = ["meta"] if device == "cpu" else ["cpu", "cuda:1"][: torch.cuda.device_count()]
    for other in others:
        for use in (layer, layer.op):
            use(x)
            with pytest.raises(nibble.Error, match=f"x is on {other}"):
                use(x.to(other))
        with pytest.raises(nibble.Error, match=f"memory is on {other}"):
            nibble.Weights(weights.problem, device, weights.memory.to(other))
        with pytest.raises(nibble.Error, match=f"on {other}"):
            weights.repack(weights.unpack().to(other))


def test_threads_share_a_module_whose_bias_is_swapped(device):
    on = Backend(device)
    layer, wrong = linear(on), []
    xs = [inputs(on, layer, rows)[0] for rows in (1, 7, 30)]
    wants = [layer(x) for x in xs]

    def work(x, want):
        wrong.extend(y for _ in range(100) if not torch.equal(y := layer(x), want))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(xs, wants, strict=True)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        layer.bias.data = layer.bias.data.clone()
        fill_freed_memory(layer.bias)
    assert not wrong


def test_threads_share_a_workspace_on_the_cpu():
    on = Backend("cpu")
    module, wrong = moe(on), []
    workspace = torch.empty(module.op.workspace_size(64), dtype=torch.uint8)

    def work(x, ids, _):
        want = module.op(x, ids)
        results = (module.op(x, ids, workspace=workspace) for _ in range(100))
        wrong.extend(y for y in results if not torch.equal(y, want))

    threads = [threading.Thread(target=work, args=inputs(on, module, m)) for m in (3, 17, 64)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not wrong


def test_a_module_does_not_copy_from_a_shrunk_storage(device):
    on = Backend(device)
    for module in (linear(on), moe(on)):
        x, *routing = inputs(on, module)
        shrink(x := x.T.contiguous().T)
        with pytest.raises(nibble.Error, match="its storage has only"):
            module(x, *routing)


def test_a_view_of_a_checkpoint_outlives_its_closing(tmp_path):
    want = torch.randn(64, 64).half()
    save_file({"a.weight": want}, path := tmp_path / "a.safetensors")
    with nibble.Model(path) as model, model._mapped("a") as layer:
        views = [layer.weights.data, model._mapped_tensor("a.weight")]
    with pytest.raises(nibble.Error, match="is closed"):
        model.load("a")
    assert all(torch.equal(view, want) for view in views)
    del views, layer
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


WITH_AN_OP = """
import atexit, gc, os, signal, sys, threading, time
sys.modules["torch"] = None
at_exit = []
atexit.register(lambda: [print(call()) for call in at_exit])
import nibble, numpy as np
matrix = nibble.quantize(np.ones((512, 512), "f4"), "mxfp4")
op, x = nibble.prepare(nibble.pack(matrix, "f16")), np.ones((4, 512), "f2")
def keep_calling(call):
    def work():
        try:
            while True:
                call()
        except nibble.Error:
            pass
    (thread := threading.Thread(target=work, daemon=True)).start()
    time.sleep(0.05)
    return thread
"""
ENDINGS = {
    "an exit handler": "at_exit.append(lambda: op(x)[0, 0] == 512)",
    "daemon threads at exit": """
keep_calling(lambda: op(x)), keep_calling(lambda: op.weights.repack(matrix))
print(True)
""",
    "a finaliser in a cycle": """
class Holder:
    def __del__(self):
        try:
            print(self.op(x)[0, 0] == 512)
        except nibble.Error as error:
            print("NULL" in str(error))
holder = Holder()
holder.op, holder.cycle = op, holder
del op, holder
gc.collect()
""",
    "a fork during a repack": """
keep_calling(lambda: op.weights.repack(matrix))
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(20)
        del op
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
print(True)
""",
    "closing during a load": """
from safetensors.numpy import save_file
save_file({"a.weight": np.ones((1024, 1024), "f2")}, os.environ["FILE"])
for _ in range(3):
    model = nibble.Model(os.environ["FILE"])
    thread = keep_calling(lambda: model.pack("a", acts="f16"))
    model.close()
    thread.join()
print(True)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_survives(tmp_path, ending):
    result = run_python(WITH_AN_OP + ENDINGS[ending], FILE=str(tmp_path / "a.safetensors"))
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_any_bytes_in_packed_memory_are_survived():
    result = run_python(
        WITH_AN_OP
        + """
order = np.arange(512, dtype="i4")[::-1].copy()
ordered = nibble.quantize(np.ones((64, 512), "f4"), "int4_g32")
weights = nibble.pack(ordered.replace(encoding="int4_g32_ordered", column_order=order), "f16")
op = nibble.prepare(weights)
for byte in (127, 255):
    weights.memory[:] = byte
    op(x), weights.unpack()
print(True)
"""
    )
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_a_run_in_place_is_refused(device):
    on = Backend(device)
    op = nibble.prepare(nibble.pack(on.sample.weights("mxfp4", K, K)), max_m=K)
    x = torch.eye(K, dtype=torch.bfloat16, device=device)
    op(x, out=torch.empty_like(x))  # so that the next is a repeated call
    with pytest.raises(nibble.Error, match="overlap"):
        op(x, out=x)
