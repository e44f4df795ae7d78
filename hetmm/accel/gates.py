"""Gates: machine code that stands in for a function, and offers its large calls to a handler.

A gate compares m·n·k with a threshold, and passes a small call straight to the original. A handler
is a Python function. It returns None to do the same, or else an `Outcome`.

The gate calls the original itself, so no frame of hetmm's is in NumPy's warnings and tracebacks.
No gate or handler is ever freed, since a thread may be in one long after its slot is restored.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from hetmm.accel import slots


class Outcome(NamedTuple):
    result: Any
    """None has the gate call the original."""
    finish: Callable[[], object] = tuple
    """The gate calls this last. If it is written in C, Ctrl-C cannot cut it short."""


Handler = Callable[..., Outcome | None]


class Settings(ctypes.Structure):
    """What every gate reads: the least m·n·k that is offered, for three kinds of call."""

    _fields_ = (
        ("blas_types", ctypes.c_double),
        ("other_types", ctypes.c_double),
        ("fortran", ctypes.c_double),
        ("main_thread", ctypes.c_uint64),
    )


settings = Settings(math.inf, math.inf, math.inf)


class PythonGate(NamedTuple):
    """For a C function of `(self, args, count, keywords)`. The handler is called as its method."""

    handler: Handler
    self_is_operand: bool = False
    has_keywords: bool = True

    def code(self, name: str, original: int) -> str:
        keywords = "%keywords" if self.has_keywords else "0"
        return f"""
        define i64 @{name}(i64 %self, i64 %args, i64 %count, i64 %keywords) {{
          %result = call i64 @python_gate(i64 {original}, i64 {id(self.handler)},
            i64 {int(self.self_is_operand)}, i64 %self, i64 %args, i64 %count, i64 {keywords})
          ret i64 %result
        }}"""


class FortranGate(NamedTuple):
    """For a routine of BLAS. The handler is given the address of the list of its arguments.

    BLAS cannot fail. So if the handler raises, it must have left C fit for the original, which
    then does the call. The exception follows as soon as Python runs again.
    """

    handler: Handler
    integer_bits: int
    sizes: tuple[int, int, int]
    """The places of m, n and k among the arguments."""

    def code(self, name: str, original: int) -> str:
        integer = f"i{self.integer_bits}"
        reads = "".join(
            f"""
          %{size}.at = inttoptr i64 %x{place} to {integer}*
          %{size}.whole = load {integer}, {integer}* %{size}.at
          %{size} = sitofp {integer} %{size}.whole to double"""
            for size, place in zip("mnk", self.sizes, strict=True)
        )
        return f"""
        define void @{name}({_ARGUMENTS}) {{{reads}
          %area = fmul double %m, %n
          %volume = fmul double %area, %k
          call void @fortran_gate(i64 {original}, i64 {id(self.handler)}, double %volume,
            {_ARGUMENTS})
          ret void
        }}"""


class ObjectGate(NamedTuple):
    """For the `tp_call` of a type. Some objects of that type are each given a function to call."""

    functions: tuple[tuple[object, Callable[..., Any]], ...]

    def code(self, name: str, original: int) -> str:
        cases = "".join(f" i64 {id(x)}, label %case{id(x)}" for x, _ in self.functions)
        calls = "".join(
            f"""
        case{id(x)}:
          %from{id(x)} = call i64 @PyObject_Call(i64 {id(function)}, i64 %args, i64 %keywords)
          ret i64 %from{id(x)}"""
            for x, function in self.functions
        )
        return f"""
        define i64 @{name}(i64 %self, i64 %args, i64 %keywords) {{
          switch i64 %self, label %pass [{cases}]{calls}
        pass:
          %original = inttoptr i64 {original} to i64 (i64, i64, i64)*
          %result = call i64 %original(i64 %self, i64 %args, i64 %keywords)
          ret i64 %result
        }}"""


Gate = PythonGate | FortranGate | ObjectGate


def build(wanted: Sequence[tuple[Gate, int]]) -> list[int]:
    """The address of each gate, made to stand before that original."""
    import llvmlite.binding as llvm

    kinds = {type(gate) for gate, _ in wanted}
    shared = _python_code() * (PythonGate in kinds) + _fortran_code() * (FortranGate in kinds)
    own = (gate.code(f"gate{i}", original) for i, (gate, original) in enumerate(wanted))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(_COMMON + shared + "".join(own)), machine
    )
    engine.finalize_object()
    addresses = [engine.get_function_address(f"gate{i}") for i in range(len(wanted))]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine.detach(), settings, tuple(wanted))))
    return addresses


def _setting(name: str) -> int:
    return ctypes.addressof(settings) + getattr(Settings, name).offset


# Pointers are passed as i64, which every 64-bit calling convention treats alike.
_COMMON = """
declare void @Py_IncRef(i64)
declare void @Py_DecRef(i64)
declare i64 @PyObject_Call(i64, i64, i64)
declare i64 @PyObject_CallNoArgs(i64)
declare i64 @PyTuple_GetItem(i64, i64)

define internal i64 @word(i64 %base, i64 %offset) {
  %address = add i64 %base, %offset
  %pointer = inttoptr i64 %address to i64*
  %value = load i64, i64* %pointer
  ret i64 %value
}

define internal i1 @reaches(double %volume, i64 %setting) {
  %pointer = inttoptr i64 %setting to double*
  %threshold = load double, double* %pointer
  %large = fcmp oge double %volume, %threshold
  ret i1 %large
}

; False if the outcome's last step raises.
define internal i1 @finish(i64 %outcome) {
  %step = call i64 @PyTuple_GetItem(i64 %outcome, i64 1)
  %returned = call i64 @PyObject_CallNoArgs(i64 %step)
  call void @Py_DecRef(i64 %returned)
  %fine = icmp ne i64 %returned, 0
  ret i1 %fine
}
"""

# gemm has 13 arguments, and Fortran adds the lengths of its two letters. Where a caller gives
# fewer, the rest are words of its stack, which are passed on and never used.
_ARGUMENT_COUNT = 15
_ARGUMENTS = ", ".join(f"i64 %x{i}" for i in range(_ARGUMENT_COUNT))


def _python_code() -> str:
    head = slots.HEAD_BYTES
    ndim, shape, dtype, char = head + 8, head + 16, head + 40, head + 9  # as NumPy's headers say
    return f"""
declare i32 @PyType_IsSubtype(i64, i64)
declare i64 @PyMethod_New(i64, i64)

; The number of dimensions, or 0 for what is no array.
define internal i64 @rank(i64 %object) {{
  %type = call i64 @word(i64 %object, i64 {head - 8})
  %subtype = call i32 @PyType_IsSubtype(i64 %type, i64 {id(np.ndarray)})
  %is_array = icmp ne i32 %subtype, 0
  br i1 %is_array, label %array, label %other
array:
  %address = add i64 %object, {ndim}
  %pointer = inttoptr i64 %address to i32*
  %narrow = load i32, i32* %pointer
  %rank = sext i32 %narrow to i64
  ret i64 %rank
other:
  ret i64 0
}}

; The entries of one array, times the length of an axis of the other.
define internal double @terms(i64 %one, i64 %rank, i64 %other, i64 %other_axis) {{
start:
  %shape = call i64 @word(i64 %one, i64 {shape})
  %other_shape = call i64 @word(i64 %other, i64 {shape})
  %other_offset = mul i64 %other_axis, 8
  %other_length = call i64 @word(i64 %other_shape, i64 %other_offset)
  %first = sitofp i64 %other_length to double
  br label %loop
loop:
  %axis = phi i64 [0, %start], [%next, %loop]
  %so_far = phi double [%first, %start], [%product, %loop]
  %offset = mul i64 %axis, 8
  %length = call i64 @word(i64 %shape, i64 %offset)
  %factor = sitofp i64 %length to double
  %product = fmul double %so_far, %factor
  %next = add i64 %axis, 1
  %more = icmp slt i64 %next, %rank
  br i1 %more, label %loop, label %done
done:
  ret double %product
}}

; What is not two matrices or stacks has no volume.
define internal i1 @is_large(i64 %a, i64 %b) {{
  %a_rank = call i64 @rank(i64 %a)
  %b_rank = call i64 @rank(i64 %b)
  %rows_axis = sub i64 %a_rank, 2
  %columns_axis = sub i64 %b_rank, 1
  %a_fits = icmp sge i64 %a_rank, 2
  %b_fits = icmp sge i64 %b_rank, 2
  %both_fit = and i1 %a_fits, %b_fits
  br i1 %both_fit, label %matrices, label %other
matrices:
  %dtype = call i64 @word(i64 %a, i64 {dtype})
  %char_address = add i64 %dtype, {char}
  %char_pointer = inttoptr i64 %char_address to i8*
  %char = load i8, i8* %char_pointer
  %folded = or i8 %char, {0x22}  ; which makes an f of f, d, F and D alone
  %in_blas = icmp eq i8 %folded, {ord("f")}
  %setting = select i1 %in_blas, i64 {_setting("blas_types")}, i64 {_setting("other_types")}
  %by_a = call double @terms(i64 %a, i64 %a_rank, i64 %b, i64 %columns_axis)
  %by_b = call double @terms(i64 %b, i64 %b_rank, i64 %a, i64 %rows_axis)
  %a_leads = fcmp ogt double %by_a, %by_b
  %volume = select i1 %a_leads, double %by_a, double %by_b
  %large = call i1 @reaches(double %volume, i64 %setting)
  ret i1 %large
other:
  %all_are = call i1 @reaches(double 0.0, i64 {_setting("blas_types")})
  ret i1 %all_are
}}

define internal i64 @vectorcall(i64 %address, i64 %self, i64 %args, i64 %count, i64 %keywords) {{
  %function = inttoptr i64 %address to i64 (i64, i64, i64, i64)*
  %result = call i64 %function(i64 %self, i64 %args, i64 %count, i64 %keywords)
  ret i64 %result
}}

define internal i64 @python_gate(i64 %original, i64 %handler, i64 %self_operands,
                                 i64 %self, i64 %args, i64 %count, i64 %keywords) {{
  %given = and i64 %count, {2**63 - 1}  ; the top bit is a flag
  %operands = add i64 %given, %self_operands
  %enough = icmp sge i64 %operands, 2
  br i1 %enough, label %measure, label %pass
measure:
  %is_method = icmp ne i64 %self_operands, 0
  %first = call i64 @word(i64 %args, i64 0)
  %a = select i1 %is_method, i64 %self, i64 %first
  %b_offset = select i1 %is_method, i64 0, i64 8
  %b = call i64 @word(i64 %args, i64 %b_offset)
  %large = call i1 @is_large(i64 %a, i64 %b)
  br i1 %large, label %bind, label %pass
bind:
  %bound = call i64 @PyMethod_New(i64 %handler, i64 %self)
  %unbound = icmp eq i64 %bound, 0
  br i1 %unbound, label %raise, label %offer
offer:
  %caller = call i64 @word(i64 %bound, i64 {slots.vectorcall_offset(MethodType)})
  %outcome = call i64 @vectorcall(i64 %caller, i64 %bound, i64 %args, i64 %count, i64 %keywords)
  call void @Py_DecRef(i64 %bound)
  switch i64 %outcome, label %taken [i64 0, label %raise  i64 {id(None)}, label %declined]
declined:
  call void @Py_DecRef(i64 %outcome)
  br label %pass
pass:
  %passed = call i64 @vectorcall(i64 %original, i64 %self, i64 %args, i64 %count, i64 %keywords)
  ret i64 %passed
taken:
  %ours = call i64 @PyTuple_GetItem(i64 %outcome, i64 0)
  %is_left = icmp eq i64 %ours, {id(None)}
  br i1 %is_left, label %left, label %computed
computed:
  call void @Py_IncRef(i64 %ours)
  br label %last
left:
  %theirs = call i64 @vectorcall(i64 %original, i64 %self, i64 %args, i64 %count, i64 %keywords)
  %raised = icmp eq i64 %theirs, 0
  br i1 %raised, label %abandon, label %last
last:
  %result = phi i64 [%ours, %computed], [%theirs, %left]
  %fine = call i1 @finish(i64 %outcome)
  br i1 %fine, label %succeed, label %discard
succeed:
  call void @Py_DecRef(i64 %outcome)
  ret i64 %result
discard:
  call void @Py_DecRef(i64 %result)
  br label %abandon
abandon:
  call void @Py_DecRef(i64 %outcome)
  br label %raise
raise:
  ret i64 0
}}
"""


def _fortran_code() -> str:
    words = f"[{_ARGUMENT_COUNT} x i64]"
    listing = "".join(
        f"""
  %at{i} = getelementptr {words}, {words}* %list, i64 0, i64 {i}
  store i64 %x{i}, i64* %at{i}"""
        for i in range(_ARGUMENT_COUNT)
    )
    return f"""
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyGILState_GetThisThreadState()
declare i64 @PyThread_get_thread_ident()
declare i64 @PyThread_get_thread_native_id()
declare i32 @getpid()
declare i64 @PyObject_CallFunction(i64, [2 x i8]*, ...)
declare void @PyErr_Fetch(i64*, i64*, i64*)
declare void @PyErr_NormalizeException(i64*, i64*, i64*)
declare i32 @PyException_SetTraceback(i64, i64)
declare void @PyErr_SetObject(i64, i64)
declare void @PyErr_WriteUnraisable(i64)
declare i32 @Py_AddPendingCall(i32 (i64)*, i64)
@one_integer = internal constant [2 x i8] c"L\\00"

define internal i32 @raise(i64 %error) {{
  %type = call i64 @word(i64 %error, i64 {slots.HEAD_BYTES - 8})
  call void @PyErr_SetObject(i64 %type, i64 %error)
  call void @Py_DecRef(i64 %error)
  ret i32 -1
}}

; Clears the exception and returns it. Its traceback goes, since that has views of the matrices.
define internal i64 @catch() {{
  %type_at = alloca i64
  %error_at = alloca i64
  %traceback_at = alloca i64
  call void @PyErr_Fetch(i64* %type_at, i64* %error_at, i64* %traceback_at)
  call void @PyErr_NormalizeException(i64* %type_at, i64* %error_at, i64* %traceback_at)
  %type = load i64, i64* %type_at
  %error = load i64, i64* %error_at
  %traceback = load i64, i64* %traceback_at
  call i32 @PyException_SetTraceback(i64 %error, i64 {id(None)})
  call void @Py_DecRef(i64 %type)
  call void @Py_DecRef(i64 %traceback)
  ret i64 %error
}}

; Python raises later only on its main thread, which is the one that signals interrupt.
define internal void @raise_later(i64 %error) {{
  %thread = call i64 @PyThread_get_thread_ident()
  %main = call i64 @word(i64 {_setting("main_thread")}, i64 0)
  %is_named = icmp eq i64 %thread, %main
  %native = call i64 @PyThread_get_thread_native_id()  ; gevent names a coroutine instead
  %narrow = call i32 @getpid()
  %process = zext i32 %narrow to i64
  %is_first = icmp eq i64 %native, %process
  %is_main = or i1 %is_named, %is_first
  br i1 %is_main, label %queue, label %print
queue:
  %refused = call i32 @Py_AddPendingCall(i32 (i64)* @raise, i64 %error)
  %queued = icmp eq i32 %refused, 0
  br i1 %queued, label %done, label %print
print:
  call i32 @raise(i64 %error)
  call void @PyErr_WriteUnraisable(i64 0)
  br label %done
done:
  ret void
}}

define internal void @fortran_gate(i64 %address, i64 %handler, double %volume, {_ARGUMENTS}) {{
  %list = alloca {words}
  %original = inttoptr i64 %address to void ({", ".join(["i64"] * _ARGUMENT_COUNT)})*
  %large = call i1 @reaches(double %volume, i64 {_setting("fortran")})
  br i1 %large, label %check_thread, label %pass
pass:
  call void %original({_ARGUMENTS})
  ret void
check_thread:  ; whoever waits for a thread that is not Python's may be holding the GIL
  %state = call i64 @PyGILState_GetThisThreadState()
  %is_pythons = icmp ne i64 %state, 0
  %all_are = call i1 @reaches(double 0.0, i64 {_setting("fortran")})
  %may_enter = or i1 %is_pythons, %all_are
  br i1 %may_enter, label %offer, label %pass
offer:{listing}
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i64 (i64, [2 x i8]*, ...) @PyObject_CallFunction(
    i64 %handler, [2 x i8]* @one_integer, {words}* %list)
  switch i64 %outcome, label %taken [i64 0, label %raised  i64 {id(None)}, label %declined]
raised:
  %error = call i64 @catch()
  call void @raise_later(i64 %error)
  br label %declined
declined:
  call void @Py_DecRef(i64 %outcome)
  call void @PyGILState_Release(i32 %gil)
  br label %pass
taken:
  %result = call i64 @PyTuple_GetItem(i64 %outcome, i64 0)
  %is_left = icmp eq i64 %result, {id(None)}
  br i1 %is_left, label %left, label %last
left:
  call void @PyGILState_Release(i32 %gil)
  call void %original({_ARGUMENTS})
  %gil_again = call i32 @PyGILState_Ensure()
  br label %last
last:
  %held = phi i32 [%gil, %taken], [%gil_again, %left]
  %fine = call i1 @finish(i64 %outcome)
  br i1 %fine, label %leave, label %raised_last
raised_last:
  %last_error = call i64 @catch()
  call void @raise_later(i64 %last_error)
  br label %leave
leave:
  call void @Py_DecRef(i64 %outcome)
  call void @PyGILState_Release(i32 %held)
  ret void
}}
"""
