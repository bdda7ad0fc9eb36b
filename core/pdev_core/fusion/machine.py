"""From IR to a function that can be called. LLVM is loaded by the first one, and not before."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from typing import Any

from pdev_core.fusion import cache, ir
from pdev_core.fusion.loops import Body

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.c_int64)


def is_loaded() -> bool:
    return "llvmlite.binding" in sys.modules


@functools.cache
def _llvm() -> tuple[Any, str, str]:
    import llvmlite.binding as llvm  # It takes 70 MB, which an idle worker must not.

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


class Function:
    """Its machine code lives as long as it does."""

    def __init__(self, text: str) -> None:
        llvm, processor, features = _llvm()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(processor, features, opt=2, jit=True)
        # The text is all that our own version and NumPy's decide, but for addresses in the table.
        key = cache.key_of(text, machine.triple, processor, features, llvm.llvm_version_info)
        context = llvm.create_context()
        if (code := cache.read(key)) is None:
            with llvm.parse_assembly(text, context) as module:
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                module.verify()
                cache.write(key, code := machine.emit_object(module))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.call = _SIGNATURE(engine.get_function_address("nest"))
        weakref.finalize(self, _close, engine, context).atexit = False


def _close(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


compiled: weakref.WeakValueDictionary[tuple[Body, bool], Function] = weakref.WeakValueDictionary()


def function(body: Body, is_careful: bool) -> Function:
    if (found := compiled.get((body, is_careful))) is None:
        found = compiled[body, is_careful] = Function(ir.source(body, is_careful))
    return found
