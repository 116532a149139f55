"""From LLVM assembly to an object file. It needs only llvmlite, so that it can run as a script.

python assembler.py TRIPLE CPU FEATURES < assembly > object
"""

import functools
import sys
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


class Machine:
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

    def object_code(self, text: str) -> bytes:
        return bytes(self.generator.emit_object(self.parse(text)))


if __name__ == "__main__":
    sys.stdout.buffer.write(Machine(*sys.argv[1:]).object_code(sys.stdin.buffer.read().decode()))
