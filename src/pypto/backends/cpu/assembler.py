"""From LLVM assembly to an object file. It needs only llvmlite, so that it can run as a script.

python assembler.py TRIPLE CPU FEATURES < assembly > object
"""

import ctypes
import functools
import sys
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi


@functools.cache
def initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


class Machine:
    """A code generator, which serves one thread at a time."""

    def __init__(self, triple: str, cpu: str, features: str) -> None:
        initialise()
        if triple != llvm.get_process_triple():
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._triple = triple
        self.generator = llvm.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=2, reloc="pic", codemodel="small"
        )

    def parse(self, text: str, context: Any = None) -> Any:
        module = llvm.parse_assembly(text, context or llvm.create_context())
        module.triple, module.data_layout = self._triple, str(self.generator.target_data)
        module.verify()
        return module

    def object_code(self, module: Any) -> bytes:
        """This is llvmlite's `emit_object` without its lock, which admits one thread to LLVM.

        LLVM needs no lock between threads that each have a machine and a context of their own.
        """
        emit, message = ffi.lib.LLVMPY_TargetMachineEmitToMemory, ffi.OutputString()
        with message:
            if not (memory := getattr(emit, "_cfn", emit)(self.generator, module, 1, message)):
                raise RuntimeError(str(message))
        start, size = ffi.lib.LLVMPY_GetBufferStart(memory), ffi.lib.LLVMPY_GetBufferSize(memory)
        code = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(memory)
        return code


if __name__ == "__main__":
    machine = Machine(*sys.argv[1:])
    sys.stdout.buffer.write(machine.object_code(machine.parse(sys.stdin.buffer.read().decode())))
