"""Compiled loops: the decorator, and the raw memory operations that numba has no words for.

numba's cache notices a change only in the file that defines a function: after editing this one, delete __pycache__.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

LINE_BYTES = 64
_BYTES = ir.IntType(8).as_pointer()


def compiled(function: Function) -> Function:
    """Compile on first use and keep the result on disk. The function runs without the GIL."""
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


def compiled_brief(function: Function) -> Function:
    """As `compiled`, for microseconds of work: it keeps the GIL, which can take milliseconds to get back."""
    return cast(Function, numba.njit(cache=True)(function))


@intrinsic
def memcpy(_: Any, target: Any, source: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTES), builder.inttoptr(args[1], _BYTES), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to an aligned target, around the cache, which saves reading the target first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        store = builder.store(value, builder.inttoptr(args[0], line), align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
        builder.call(hint, [builder.inttoptr(args[0], _BYTES), flag(0), flag(3), flag(1)])  # To read, to keep, data

    return types.void(types.int64), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 atomically, and return what it was. Earlier writes, streamed ones too, become visible first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return builder.atomic_rmw("add", builder.inttoptr(args[0], ir.IntType(64).as_pointer()), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


def address_of(function: Any) -> int:
    """Of a ctypes function. It differs in each process, so a compiled loop takes it as an argument."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@intrinsic
def call(_: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a C function of up to three pointers or integers. It ignores the arguments that it does not have."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(word, [word] * 3).as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit
