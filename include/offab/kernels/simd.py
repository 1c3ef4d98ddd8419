"""Numba types and intrinsics for SIMD vectors of floats, and for prefetching.

LLVM does not keep a short array in registers across a loop, which slows the hottest kernels by a
factor of about four. It lowers these vector types to the processor's register width. The operators
+, -, * and / work on vectors, and broadcast scalars.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_jitable, register_model

from offab.kernels.jit import kernel

intrinsic: Any = extending.intrinsic  # its stubs require the typing context, which callers omit
inlined: Any = register_jitable(forceinline=True)
_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[-1]  # in Numba's cache key
WIDTH = 32 if "+avx512f" in _CPU_FEATURES else 16  # float64 lanes; more would spill registers
SHORT_WIDTH = 8  # float64 lanes of a short vector, which can start at any element of an array
FLOAT32_WIDTH = 16  # lanes of a float32 vector
_CACHE_LINE_BYTES, _PREFETCH_DISTANCE = 64, 64


class _VectorType(types.Type):
    def __init__(self, width: int, element_type: types.Float = types.float64) -> None:
        super().__init__(f"Vector{width}x{element_type}")
        self.width, self.element_type = width, element_type


_FULL_VECTOR = _VectorType(WIDTH)
_SHORT_VECTOR = _VectorType(SHORT_WIDTH)
_FLOAT32_VECTOR = _VectorType(FLOAT32_WIDTH, types.float32)


def _to_llvm_type(vector_type: _VectorType) -> ir.VectorType:
    is_double = vector_type.element_type == types.float64
    return ir.VectorType(ir.DoubleType() if is_double else ir.FloatType(), vector_type.width)


def _format_intrinsic_suffix(vector_type: _VectorType) -> str:
    """Return the type's suffix in LLVM intrinsic names, such as v16f64."""
    return f"v{vector_type.width}f{vector_type.element_type.bitwidth}"


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_type: _VectorType) -> None:
        super().__init__(manager, front_type, _to_llvm_type(front_type))


def _broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType = _FULL_VECTOR
) -> Any:
    """Copy a scalar to every lane. A vector is returned unchanged."""
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.element_type)
    first_lane = builder.insert_element(_to_llvm_type(vector_type)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(
        first_lane, first_lane, ir.VectorType(ir.IntType(32), vector_type.width)(None)
    )


def _find_vector_type(*value_types: Any) -> _VectorType | None:
    return next(
        (value_type for value_type in value_types if isinstance(value_type, _VectorType)), None
    )


def _broadcast_operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    vector_type = _find_vector_type(*signature.args)
    pairs = zip(arguments, signature.args, strict=True)
    return [
        _broadcast(context, builder, value, value_type, vector_type or _FULL_VECTOR)
        for value, value_type in pairs
    ]


def _make_load_and_store(vector_type: _VectorType, stride: int) -> tuple[Any, Any]:
    """Make intrinsics that access element `stride * index` of a contiguous float64 array."""

    def build_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        start = builder.gep(data, [builder.mul(arguments[1], arguments[1].type(stride))])
        return builder.bitcast(start, _to_llvm_type(vector_type).as_pointer())

    def load(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(build_pointer(context, builder, signature, arguments), align=8)

        return vector_type(array, types.intp), generate

    def store(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            vector = _broadcast(context, builder, arguments[2], value, vector_type)
            builder.store(vector, build_pointer(context, builder, signature, arguments), align=8)

        return types.void(array, types.intp, value), generate

    return intrinsic(load), intrinsic(store)


load, store = _make_load_and_store(_FULL_VECTOR, WIDTH)
load_short, store_short = _make_load_and_store(_SHORT_VECTOR, 1)


def _call_intrinsic(
    builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any
) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, **options)


def _build_address_and_mask(
    context: Any, builder: Any, signature: Any, arguments: Any, vector_type: _VectorType
) -> tuple[Any, Any]:
    """For arguments (array, start, stop), return the address and a mask of lanes before `stop`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    address = builder.bitcast(
        builder.gep(data, [arguments[1]]), _to_llvm_type(vector_type).as_pointer()
    )
    int32, index_vector = ir.IntType(32), ir.VectorType(ir.IntType(32), vector_type.width)
    remaining = builder.trunc(builder.sub(arguments[2], arguments[1]), int32)
    remaining = builder.insert_element(index_vector(None), remaining, int32(0))
    remaining = builder.shuffle_vector(remaining, remaining, index_vector(None))
    return address, builder.icmp_signed(
        "<", index_vector(list(range(vector_type.width))), remaining
    )


def _make_masked_load(vector_type: _VectorType) -> Any:
    """Make an intrinsic that loads `array[start:stop]` and sets the remaining lanes to `fill`."""

    def load(_: Any, array: Any, start: Any, stop: Any, fill: Any) -> Any:
        stored_type = _VectorType(vector_type.width, array.dtype)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address, mask = _build_address_and_mask(
                context, builder, signature, arguments, stored_type
            )
            fill_vector = _broadcast(context, builder, arguments[3], fill, stored_type)
            name = f"llvm.masked.load.{_format_intrinsic_suffix(stored_type)}.p0"
            alignment = ir.IntType(32)(4)
            loaded = _call_intrinsic(
                builder, name, _to_llvm_type(stored_type), address, alignment, mask, fill_vector
            )
            if stored_type == vector_type:
                return loaded
            convert = (
                builder.fpext if vector_type.element_type == types.float64 else builder.fptrunc
            )
            return convert(loaded, _to_llvm_type(vector_type))

        return vector_type(array, types.intp, types.intp, fill), generate

    return intrinsic(load)


load_masked, load_short_masked, load_float32_masked = map(
    _make_masked_load, (_FULL_VECTOR, _SHORT_VECTOR, _FLOAT32_VECTOR)
)


@intrinsic
def store_masked(_: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
    """Store the first lanes in `array[start:stop]`, whose dtype must match the vector's."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, mask = _build_address_and_mask(context, builder, signature, arguments, value)
        name = f"llvm.masked.store.{_format_intrinsic_suffix(value)}.p0"
        alignment = ir.IntType(32)(4)
        _call_intrinsic(builder, name, ir.VoidType(), arguments[3], address, alignment, mask)

    if array.dtype != value.element_type:
        return None
    return types.void(array, types.intp, types.intp, value), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. An out-of-bounds index is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        read_access, max_locality, data_cache = map(ir.IntType(32), (0, 3, 1))
        _call_intrinsic(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            address,
            read_access,
            max_locality,
            data_cache,
        )

    return types.void(array, types.intp), generate


@intrinsic
def broadcast_float32(_: Any, scalar: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[0], scalar, _FLOAT32_VECTOR)

    return _FLOAT32_VECTOR(scalar), generate


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = _to_llvm_type(vector).element
        name = f"llvm.vector.reduce.fadd.{_format_intrinsic_suffix(vector)}"
        return _call_intrinsic(
            builder, name, element_type, element_type(-0.0), arguments[0], fastmath=("reassoc",)
        )

    return vector.element_type(vector), generate


@intrinsic
def select_if_less(_: Any, value: Any, bound: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `value < bound`, and `if_false` in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right, *choices = _broadcast_operands(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    vector_type = _find_vector_type(value, bound, if_true, if_false) or _FULL_VECTOR
    return vector_type(value, bound, if_true, if_false), generate


@intrinsic
def mask_less(_: Any, value: Any, bound: Any) -> Any:
    """Return a bit mask of the lanes where `value < bound`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_below = builder.fcmp_ordered(
            "<", *_broadcast_operands(context, builder, signature, arguments)
        )
        return builder.zext(
            builder.bitcast(is_below, ir.IntType(is_below.type.count)), ir.IntType(64)
        )

    return types.int64(value, bound), generate


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


@intrinsic
def find_lowest_set_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return bits(bits), generate


@intrinsic
def _round_to_power_of_two(_: Any, exponent: Any) -> Any:
    """Return n = round(exponent) and 2**n, for |n| < 1023."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, integers = _to_llvm_type(_FULL_VECTOR), ir.VectorType(ir.IntType(64), WIDTH)
        rounded = _call_intrinsic(builder, f"llvm.rint.v{WIDTH}f64", floats, *arguments)
        # Adding 2**52 leaves the biased exponent in the low bits of the float.
        biased = builder.fadd(rounded, floats([2.0**52 + 1023] * WIDTH))
        bits = builder.shl(builder.bitcast(biased, integers), integers([52] * WIDTH))
        power = builder.bitcast(bits, floats)
        return context.make_tuple(builder, signature.return_type, [rounded, power])

    return types.UniTuple(_FULL_VECTOR, 2)(exponent), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = _broadcast_operands(context, builder, signature, arguments)
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return (_find_vector_type(left, right) or _FULL_VECTOR)(left, right), generate

    @overload(python_operator, jit_options={"forceinline": True})
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # Numba compares signatures
        return (lambda left, right: apply(left, right)) if _find_vector_type(left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inlined
def clip_above(value: Any, bound: Any) -> Any:
    """Return the lane-wise minimum."""
    return select_if_less(value, bound, value, bound)


@inlined
def clip_below(value: Any, bound: Any) -> Any:
    """Return the lane-wise maximum."""
    return select_if_less(bound, value, value, bound)


@inlined
def mask_at_least(vector: Any, bound: Any) -> int:
    """Return a bit mask of the WIDTH lanes where `vector` is not less than `bound`."""
    return mask_less(vector, bound) ^ (2**WIDTH - 1)


@inlined
def compute_exp_and_expm1(z: Any) -> tuple[Any, Any]:
    """Return exp(z) and exp(z) - 1, each with a relative error under 3e-11, for |z| < 700."""
    exponent, power = _round_to_power_of_two(z * (1 / math.log(2)))
    remainder = z - exponent * math.log(2)
    series = remainder * (1 / 362880) + 1 / 40320
    series = ((series * remainder + 1 / 5040) * remainder + 1 / 720) * remainder + 1 / 120
    series = (
        ((series * remainder + 1 / 24) * remainder + 1 / 6) * remainder + 0.5
    ) * remainder + 1.0
    scaled = power * (series * remainder)
    return scaled + power, scaled + (power - 1.0)


@inlined
def compute_clipped_exp(z: Any) -> Any:
    """Return exp(z), clipped to about [1e-130, 1e130]."""
    return compute_exp_and_expm1(clip_above(clip_below(z, -300.0), 300.0))[0]


@inlined
def prefetch_range(array: np.ndarray, start: int, stop: int) -> None:
    for index in range(start, stop, _CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, index)


@inlined
def get_prefetch_index(indices: np.ndarray, index: int) -> int:
    """Return the element of `indices` that a loop at `index` reaches after one memory latency."""
    return indices[
        min(np.uint64(index) + np.uint64(_PREFETCH_DISTANCE), np.uint64(len(indices) - 1))
    ]


@inlined
def count_vectors(length: int) -> int:
    """Return the number of WIDTH-lane vectors needed for `length` elements."""
    return (length + WIDTH - 1) // WIDTH


@kernel
def allocate_vectors(vector_count: int) -> np.ndarray:
    """Return `vector_count * WIDTH` zeros, aligned so that no load straddles two cache lines."""
    buffer = np.zeros(vector_count * WIDTH + 8)
    padding = (-np.int64(buffer.ctypes.data) // 8) % 8
    return buffer[padding : padding + vector_count * WIDTH]
